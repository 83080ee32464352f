"""`nemoserve batch` finishes a batch that commit 95b29a7 began, on real Ray Data and vLLM."""

import json
import subprocess

import pytest
import yaml

from tests.released.stored import BATCH_MODEL_ARGS, unpack_stored
from tests.support.ray_cluster import BIN

pytestmark = pytest.mark.slow


def test_the_old_records_stay_and_the_other_lines_are_answered(tmp_path):
    folder = unpack_stored(tmp_path) / "batch"
    *old_records, _torn = (folder / "out.jsonl").read_bytes().splitlines()
    model = {
        "name": "atlas",
        "import_path": "nemoserve_ray:build_model",
        "route_prefix": None,
        "args": BATCH_MODEL_ARGS,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [model]}))

    command = [BIN / "nemoserve", "batch", "in.jsonl", "out.jsonl", "--config", "config.yaml", "--address", "local"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "6 records, of which 0 are errors" in result.stdout
    records = (folder / "out.jsonl").read_bytes().splitlines()
    assert [json.loads(record)["custom_id"] for record in records] == [f"line-{number}" for number in range(1, 7)]
    assert set(old_records) < set(records)
