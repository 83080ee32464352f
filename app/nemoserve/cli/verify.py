"""`nemoserve verify`: check that a converted folder is the checkpoint's model."""

from argparse import Namespace

from nemoserve.cli.checkpoint_arguments import conversion_flags, refuse_serve_config
from nemoserve.cli.printing import print_warning, size_text
from nemoserve.cli.progress_bar import progress_bar
from nemoserve.conversion.options import resolve_options
from nemoserve.local.conversion import verify
from nemoserve.local.conversion_job import ConversionJob


def run(arguments: Namespace) -> None:
    refuse_serve_config(arguments.checkpoint)
    requested = resolve_options(**conversion_flags(arguments))
    with progress_bar("comparing") as progress:
        job = ConversionJob.from_locations(arguments.checkpoint, arguments.base, arguments.merge)
        plan = verify(job, arguments.out, requested, progress)

    tensors = f"{len(plan.weights.targets)} tensors ({size_text(plan.weight_bytes)})"
    print(f"{arguments.out} is the checkpoint's model: {tensors} and every setting are equal.")
    options_used = plan.provenance()["options"]
    if options_used["overrides"]:
        print(f"It was converted with these corrections: {options_used['overrides']}")
    if vouched_for := plan.provenance().get("vouched_for"):
        print(f"It was converted on the word that these settings are harmless: {', '.join(vouched_for)}")
    for note in plan.notes:
        print_warning(note)
    if options_used["tokenizer_supplied"] and requested.tokenizer is None:
        print(
            "Its tokenizer was supplied apart, and is unchanged since. Add --tokenizer to compare it with its source."
        )
