"""A disk, a bucket or the Hub that fails is never taken for one that holds nothing."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from blake3 import blake3
from werkzeug.wrappers import Request, Response

from nemoserve import convert
from nemoserve.checkpoint.source import locate, without_download
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import CheckpointError, ConfigError, OutputError, SourceUnavailableError
from tests.support.references import TRAINED, ZARR, Reference
from tests.support.stores import serving

NAMED_TOKENIZER = Reference("nemo1-llama31-torchdist")


def is_listing(request):
    return "list-type" in request.args


@pytest.mark.parametrize("status", [500, 503])
def test_a_bucket_that_is_down_is_tried_as_often_as_its_client_is_told_to(status, s3, gate):
    gate.refuse = lambda request: status
    with pytest.raises(SourceUnavailableError, match=r"Cannot read s3://models/m\.nemo"):
        locate("s3://models/m.nemo")
    assert len(gate.refused) == 2  # AWS_MAX_ATTEMPTS.


def test_a_read_that_keeps_failing_is_retried_in_one_place_only(s3, gate):
    s3.pipe("models/m.nemo", b"content")
    blob = locate("s3://models/m.nemo").content
    gate.refuse = lambda request: 500
    with pytest.raises(SourceUnavailableError):
        blob.read()
    assert len(gate.refused) == 2


def test_a_passing_fault_is_overcome(s3, gate):
    s3.pipe("models/m.nemo", b"content")
    blob = locate("s3://models/m.nemo").content
    gate.refuse = lambda request: None if gate.refused else 503
    assert blob.read() == b"content"
    assert len(gate.refused) == 1


@pytest.mark.parametrize("may_list", [False, True])
def test_a_refusal_is_called_one(may_list, s3, gate):
    s3.pipe("models/m.nemo", b"content")
    gate.refuse = lambda request: None if may_list and is_listing(request) else 403
    with pytest.raises(ConfigError, match=r"Access to s3://models/m\.nemo was refused"):
        locate("s3://models/m.nemo")


@pytest.mark.parametrize(("status", "error"), [(403, ConfigError), (500, SourceUnavailableError)])
def test_a_subfolder_that_cannot_be_listed(status, error, s3, gate):
    for name in ("context/model.yaml", "weights/.metadata"):
        s3.pipe(f"models/run/{name}", b"content")
    gate.refuse = lambda request: request.args.get("prefix") == "run/weights/" and status
    with pytest.raises(error, match="s3://models/run/weights"):
        locate("s3://models/run")


def test_neighbours_that_cannot_be_listed_now_are_not_taken_to_be_absent(s3, gate):
    s3.pipe("models/run/m.nemo", b"content")
    gate.refuse = lambda request: is_listing(request) and 500
    with pytest.raises(SourceUnavailableError):
        locate("s3://models/run/m.nemo")


def test_a_key_that_may_read_but_not_list_gets_the_checkpoint_and_its_tokenizer(s3, gate, tmp_path):
    s3.put(str(NAMED_TOKENIZER.tokenizer), "models/run", recursive=True)
    s3.put(str(NAMED_TOKENIZER.path), "models/run/m.nemo")
    held = {f"/{key}" for key in s3.find("models")}
    gate.refuse = lambda request: request.path not in held and 403
    assert NAMED_TOKENIZER.logit_error(convert("s3://models/run/m.nemo", tmp_path / "out")) < 1e-3


@pytest.mark.parametrize("location", ["s3://models/run", "s3://models/run/weights"])
def test_a_key_that_is_confined_to_a_prefix(location, s3, gate):
    for name in ("context/model.yaml", "weights/.metadata"):
        s3.pipe(f"models/run/{name}", b"content")
    held = {f"/{key}" for key in s3.find("models")}
    gate.refuse = lambda request: (
        not (request.path in held or request.args.get("prefix", "").startswith("run/")) and 403
    )
    assert locate(location).content.keys() == {"context/model.yaml", "weights/.metadata"}


@pytest.mark.parametrize("part", ["", "weights"])
@pytest.mark.parametrize(
    ("code", "error", "cause"),
    [(errno.EACCES, ConfigError, "Permission denied"), (errno.EIO, SourceUnavailableError, "Input/output error")],
)
def test_a_local_folder_that_cannot_be_read(part, code, error, cause, failing):
    with failing(TRAINED.path / part, code), pytest.raises(error, match=cause):
        locate(str(TRAINED.path))


def test_a_volumes_lost_and_found_is_no_fault(failing, tmp_path):
    source = TRAINED.unpacked(tmp_path / "volume")
    (source / "lost+found").mkdir()
    with failing(source / "lost+found", errno.EACCES):
        assert locate(str(source)).name == str(source)


class Hub:
    """As much of the Hub as a download needs, for one repository of two shards."""

    COMMIT = "a" * 40
    SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    FILES = ("config.json", "tokenizer.json", "model.safetensors.index.json", "1_Pooling/config.json", *SHARDS)

    def __init__(self):
        self.withheld = ()

    def answer(self, request):
        if "/tree/" in request.path:
            files = [{"type": "file", "path": name, "size": 2, "oid": "b" * 40} for name in [*self.FILES, "README.md"]]
            return Response(json.dumps(files))
        if request.path.startswith("/api/"):
            return Response(json.dumps({"id": "org/model", "sha": self.COMMIT}))
        name = request.path.partition(f"{self.COMMIT}/")[2]
        if name in self.withheld:
            return Response(status=403)
        return Response("{}", headers={"X-Repo-Commit": self.COMMIT, "ETag": blake3(name.encode()).hexdigest(20)})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    with serving(Request.application(hub.answer)) as url:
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
    return Path(locate("hf://org/model", accept_hugging_face=True).name)


@pytest.mark.parametrize("withheld", [Hub.SHARDS[1], "tokenizer.json", "1_Pooling/config.json"])
def test_a_download_that_fails_part_way_is_no_model(withheld, hub, monkeypatch):
    hub.withheld = [withheld]
    with pytest.raises(ConfigError, match=f"Cannot fetch org/model.*lacks.*{withheld}"):
        fetch()
    assert without_download("hf://org/model") is None
    hub.withheld = []
    folder = fetch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch() == folder
    (folder / withheld).unlink()
    with pytest.raises(ConfigError, match=f"lacks {withheld}"):
        fetch()


def test_a_cache_with_no_listing_still_needs_every_shard(hub, tmp_path, monkeypatch):
    folder = fetch()
    copy = shutil.copytree(tmp_path / "hub", tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("trees"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(copy))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch().name == folder.name
    (fetch() / Hub.SHARDS[0]).unlink()
    with pytest.raises(ConfigError, match=f"lacks {Hub.SHARDS[0]}"):
        fetch()


def test_a_hub_cache_that_cannot_be_read_is_not_called_empty(hub, failing):
    folder = fetch()
    with failing(folder), pytest.raises(SourceUnavailableError, match="Input/output error"):
        without_download("hf://org/model")


@pytest.mark.parametrize(
    ("typed", "right"),
    [
        ("s3:/bucket/x", "s3://bucket/x"),
        (Path("s3://bucket/x"), "s3://bucket/x"),
        ("s3:bucket/x", "s3://bucket/x"),
        ("s3//bucket/x", "s3://bucket/x"),
        ("s3:///bucket/x", "s3://bucket/x"),
        ("S3://bucket/x", "s3://bucket/x"),
        ("hf:/org/name", "hf://org/name"),
    ],
)
def test_a_malformed_address(typed, right, tmp_path):
    with pytest.raises(ConfigError, match=f"is malformed. Write {right},"):
        convert(typed, tmp_path / "out")


@pytest.mark.parametrize("key", ["tokenizer", "training_config", "adapter_dir", "cache_dir"])
def test_a_malformed_address_in_any_setting(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"s3:/bucket/x is (malformed|not a folder)"):
        prepare_folder(ModelArgs(checkpoint=str(ZARR.path), **{key: "s3:/bucket/x"}))


def test_an_address_is_not_made_into_a_local_output_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutputError, match="not a local folder"):
        convert(ZARR.path, Path("s3://bucket/x"))


def test_a_local_name_that_only_looks_like_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ZARR.path, "hf:old.nemo")
    assert locate("hf:old.nemo").name == str(tmp_path / "hf:old.nemo")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("given_apart", [False, True])
def test_a_training_config_that_is_not_utf8(encoding, given_apart, tmp_path):
    config = ZARR.unpacked(tmp_path / "source") / "model_config.yaml"
    config.write_bytes(f"note: café\n{config.read_text()}".encode(encoding))
    source, options = (ZARR.path, {"training_config": config}) if given_apart else (config.parent, {})
    with pytest.raises(CheckpointError, match=r"model_config\.yaml is not UTF-8 text: line 1 "):
        convert(source, tmp_path / "out", **options)
