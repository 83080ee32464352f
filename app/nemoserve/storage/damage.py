"""Turn the errors that a malformed file causes in its parser into one message that names the file."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from nemoserve.errors import CheckpointError


@contextmanager
def reporting_damage(source: str) -> Iterator[None]:
    """Report a missing key, a wrong type or the like inside the block as damage to the file named `source`.

    This lets a parser walk an untrusted structure as if it were sound, without a check at every step.
    """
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
