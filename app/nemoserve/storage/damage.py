"""Report what an untrusted file makes its reader trip over."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from nemoserve.errors import CheckpointError


@contextmanager
def reporting_damage(source: str) -> Iterator[None]:
    """Untrusted structures are walked as if they were sound; whatever that trips over is damage."""
    try:
        yield
    except (
        pickle.UnpicklingError,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise CheckpointError(
            f"{source} is truncated or damaged ({type(error).__name__}: {error}). Copy or download it again."
        ) from None
