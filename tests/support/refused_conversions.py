"""What the tests of refused checkpoints share."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from nemoserve.cli.main import main
from tests.support.references import Reference

PER_RANK = Reference("nemo1-llama-mprank-tp2")
QWEN = Reference("nemo2-qwen2")
ZARR_FC1 = "model_weights/model.decoder.layers.mlp.linear_fc1.weight"  # One tensor's folder in the zarr reference.
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 890880\n"


def assert_refused(source, *expected, flags=()):
    """Check that `nemoserve convert` fails without a traceback, prints each expected text, and leaves no output."""
    printed = io.StringIO()
    with TemporaryDirectory() as scratch:
        new_folder = Path(scratch) / "new"
        with redirect_stdout(printed), redirect_stderr(printed):
            status = main([str(word) for word in ("convert", source, new_folder / "out", *flags)])
        assert status == 1, f"The exit status is {status}: {printed.getvalue()}"
        for text in expected:
            assert text in printed.getvalue(), f"{text!r} is not in the refusal: {printed.getvalue()}"
        assert not new_folder.exists(), "The refused conversion left a folder behind."


class MakesFolderWhenLoaded:
    """An object whose pickle or YAML makes a folder if a loader runs the code that it names."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
