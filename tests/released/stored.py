"""Unpack what commit 95b29a7 stored. `write_with_95b29a7.py` shows how each part was made, from `examples/`."""

import tarfile
from pathlib import Path

from tests.support.references import ROOT

CHECKPOINT = ROOT / "examples/atlas.nemo"
JSON_ADAPTER = ROOT / "examples/adapters/json.nemo"
BATCH_MODEL_ARGS = {"checkpoint": str(CHECKPOINT), "adapters": {"json": str(JSON_ADAPTER)}}


def unpack_stored(folder):
    with tarfile.open(Path(__file__).with_name("95b29a7.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder
