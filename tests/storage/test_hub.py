"""A model from the Hub is used only when all of its files have come down."""

import json
import shutil
from pathlib import Path

import pytest
from blake3 import blake3
from werkzeug.wrappers import Request, Response

from nemoserve.checkpoint.source import locate, location_without_download
from nemoserve.errors import ConfigError, SourceUnavailableError
from tests.support.stores import serve_on_loopback

MODEL = "hf://org/model"
COMMIT = "a" * 40
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
FILES = ("config.json", "tokenizer.json", "model.safetensors.index.json", "1_Pooling/config.json", *SHARDS, "README.md")
SOME_NEEDED_FILES = [SHARDS[1], "tokenizer.json", "1_Pooling/config.json"]


class FakeHub:
    """As much of the Hub as a download needs, for one repository. It refuses the files in `forbidden`."""

    def __init__(self):
        self.forbidden = []

    def answer(self, request):
        if "/tree/" in request.path:
            return Response(json.dumps([{"type": "file", "path": name, "size": 2, "oid": "b" * 40} for name in FILES]))
        if request.path.startswith("/api/"):
            return Response(json.dumps({"id": "org/model", "sha": COMMIT}))
        name = request.path.partition(f"{COMMIT}/")[2]
        if name in self.forbidden:
            return Response(status=403)
        return Response("{}", headers={"X-Repo-Commit": COMMIT, "ETag": blake3(name.encode()).hexdigest(20)})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Points the Hub's client at a `FakeHub` on loopback, and at an empty cache."""
    hub = FakeHub()
    with serve_on_loopback(Request.application(hub.answer)) as url:
        settings = {
            "constants.HF_HUB_CACHE": str(tmp_path / "hub"),
            "constants.HF_HUB_OFFLINE": False,
            "constants.HF_HUB_DISABLE_TELEMETRY": True,
            "constants.ENDPOINT": url,
            "constants.HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "hf_api.api.endpoint": url,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.{name}", value)
        yield hub


def fetch():
    return Path(locate(MODEL, accept_hugging_face=True).name)


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("file", SOME_NEEDED_FILES)
def test_a_download_that_fails_part_way_is_no_model_until_it_is_finished(file, hub, monkeypatch):
    hub.forbidden = [file]
    with pytest.raises(ConfigError, match=f"Cannot fetch org/model.*lacks.*{file}"):
        fetch()
    assert location_without_download(MODEL) is None

    hub.forbidden = []
    folder = fetch()
    go_offline(monkeypatch)
    assert fetch() == folder


@pytest.mark.parametrize("file", SOME_NEEDED_FILES)
def test_a_cached_copy_that_has_lost_a_file_is_refused_offline(file, monkeypatch):
    folder = fetch()
    go_offline(monkeypatch)
    (folder / file).unlink()
    with pytest.raises(ConfigError, match=f"lacks {file}"):
        fetch()


def test_a_cache_with_no_listing_still_needs_every_shard(tmp_path, monkeypatch):
    folder = fetch()
    copy = shutil.copytree(tmp_path / "hub", tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("trees"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(copy))
    go_offline(monkeypatch)
    copied_folder = fetch()
    assert copied_folder.name == folder.name

    (copied_folder / SHARDS[0]).unlink()
    with pytest.raises(ConfigError, match=f"lacks {SHARDS[0]}"):
        fetch()


def test_a_cache_that_cannot_be_read_is_not_called_empty(failing_disk):
    folder = fetch()
    with failing_disk(folder), pytest.raises(SourceUnavailableError, match="Input/output error"):
        location_without_download(MODEL)
