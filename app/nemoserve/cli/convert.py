"""`nemoserve convert` and `nemoserve verify`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemoserve.cli.common import conversion_flags, refuse_serve_config, size_text
from nemoserve.conversion.model_plan import resolve_options
from nemoserve.conversion.output import convert
from nemoserve.conversion.verification import verify
from nemoserve.conversion.writing import Progress
from nemoserve.local.conversion_job import ConversionJob


def run_convert(arguments: Namespace) -> None:
    refuse_serve_config(arguments.checkpoint)
    with _progress_bar("converting") as progress:
        folder = convert(
            arguments.checkpoint,
            arguments.out,
            base=arguments.base,
            merge=arguments.merge,
            progress=progress,
            **conversion_flags(arguments),
        )
    print(f"Wrote {folder}")


def run_verify(arguments: Namespace) -> None:
    refuse_serve_config(arguments.checkpoint)
    options = resolve_options(**conversion_flags(arguments))
    with _progress_bar("comparing") as progress:
        job = ConversionJob.of(arguments.checkpoint, arguments.base, arguments.merge)
        plan = verify(job, Path(arguments.out).expanduser(), options, progress)
    tensors = f"{len(plan.weights.targets)} tensors ({size_text(plan.weight_bytes)})"
    print(f"{arguments.out} is the checkpoint's model: {tensors} and every setting are equal.")
    used = plan.provenance()["options"]
    if used["overrides"]:
        print(f"It was converted with these corrections: {used['overrides']}")
    if used["tokenizer_supplied"] and options.tokenizer is None:
        print(
            "Its tokenizer was supplied apart, and is unchanged since. Add --tokenizer to compare it with its source."
        )


@contextmanager
def _progress_bar(label: str) -> Iterator[Progress]:
    """It appears with the first bytes, so that a refusal stands alone."""
    with ExitStack() as stack:
        bar: Any = None

        def progress(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                bar = stack.enter_context(tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=0.5))
            bar.update(done - bar.n)

        yield progress
