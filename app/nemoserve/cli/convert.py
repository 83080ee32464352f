"""`nemoserve convert`: write a folder that transformers and vLLM load."""

from argparse import Namespace

from nemoserve.cli.checkpoint_arguments import conversion_flags, refuse_serve_config
from nemoserve.cli.progress_bar import progress_bar
from nemoserve.local.conversion import convert


def run(arguments: Namespace) -> None:
    refuse_serve_config(arguments.checkpoint)
    with progress_bar("converting") as progress:
        folder = convert(
            arguments.checkpoint,
            arguments.out,
            base=arguments.base,
            merge=arguments.merge,
            progress=progress,
            **conversion_flags(arguments),
        )
    print(f"Wrote {folder}")
