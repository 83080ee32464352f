"""The progress bar of `nemoserve convert` and `nemoserve verify`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from tqdm import tqdm

from nemoserve.conversion.progress import Progress

_REDRAW_INTERVAL_S = 0.5


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a callback that draws a bar. The bar appears with the first bytes, so that a refusal stands alone."""
    with ExitStack() as cleanup:
        bar: tqdm[NoReturn] | None = None

        def show_progress(done_bytes: int, total_bytes: int) -> None:
            nonlocal bar
            if bar is None:
                bar = tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, mininterval=_REDRAW_INTERVAL_S)
                cleanup.enter_context(bar)
            bar.update(done_bytes - bar.n)

        yield show_progress
