"""Whatever form a checkpoint is passed in, it gives the same bytes."""

import asyncio
import os
import shutil
import tarfile

import pytest
import yaml

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.model_plan import ConversionOptions
from nemoserve.errors import ConfigError, UnsupportedError
from tests.support.references import BRIDGE, TRAINED, ZARR, Reference, contents, pack

NAMED_TOKENIZER = Reference("nemo1-llama31-torchdist")


@pytest.fixture
def same_as(tmp_path):
    def check(reference, location, **options):
        found = contents(convert(location, tmp_path / "found", **options))
        expected = contents(convert(reference.path, tmp_path / "expected", tokenizer=reference.tokenizer))
        assert found.pop("nemoserve.json")
        assert expected.pop("nemoserve.json")
        assert found == expected

    return check


def symlinked(source, tmp_path):
    """As a Hub snapshot is: real folders whose files are links to blobs."""
    snapshot = tmp_path / "snapshot"
    shutil.copytree(source, snapshot, copy_function=lambda file, link: os.symlink(file, link))
    return snapshot


def inside(folder, source, name):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, folder / name)
    return folder


FORMS = {
    "unpacked": (ZARR, lambda source, tmp: source),
    "its weights folder": (ZARR, lambda source, tmp: source / "model_weights"),
    "its config file": (ZARR, lambda source, tmp: source / "model_config.yaml"),
    "gzip": (ZARR, lambda source, tmp: pack(source, tmp / "m.nemo", mode="w:gz")),
    "under a top folder": (ZARR, lambda source, tmp: pack(source, tmp / "m.nemo", top="my model")),
    "upper case, spaces, accents": (ZARR, lambda source, tmp: pack(source, tmp / "Mon modèle [v2].NEMO")),
    "the only file of a folder": (
        ZARR,
        lambda source, tmp: inside(tmp / "run/checkpoints", ZARR.path, "M.Nemo").parent,
    ),
    "a tar of a .nemo": (
        ZARR,
        lambda source, tmp: pack(inside(tmp / "d", ZARR.path, "m.nemo"), tmp / "d.tgz", mode="w:gz"),
    ),
    "an unpacked snapshot": (ZARR, symlinked),
    "weights/": (TRAINED, lambda source, tmp: f"{source}/weights/"),
    "a tar of NeMo 2": (TRAINED, lambda source, tmp: pack(source, tmp / "m.tar", top="checkpoint")),
    "a gzip of NeMo 2": (TRAINED, lambda source, tmp: pack(source, tmp / "m.tar.gz", mode="w:gz")),
    "a NeMo 2 snapshot": (TRAINED, symlinked),
    "an iteration": (BRIDGE, lambda source, tmp: source / "iter_0000000"),
    "a tar of Bridge": (BRIDGE, lambda source, tmp: pack(source, tmp / "m.tar", top="run")),
}


@pytest.mark.parametrize("form", FORMS)
def test_form(form, tmp_path, same_as):
    reference, make = FORMS[form]
    same_as(reference, make(reference.unpacked(tmp_path / "source"), tmp_path))


def test_nothing_is_written_to_the_source(tmp_path, same_as):
    source = pack(
        TRAINED.unpacked(tmp_path / "t"), inside(tmp_path / "source", __file__, "note") / "m.nemo", mode="w:gz"
    )
    source.parent.chmod(0o555)
    before = source.parent.stat().st_mtime_ns
    same_as(TRAINED, source)
    assert source.parent.stat().st_mtime_ns == before


def test_a_config_saved_on_windows(tmp_path, same_as):
    config = ZARR.unpacked(tmp_path / "source") / "model_config.yaml"
    config.write_bytes(b"\xef\xbb\xbf\r\n" + config.read_bytes().replace(b"\n", b"\r\n").replace(b"1.0e-05", b"1e-5"))
    same_as(ZARR, tmp_path / "source")


def test_an_archive_with_hard_links_and_macos_twins(tmp_path, same_as):
    source = ZARR.unpacked(tmp_path / "source")
    (source / "._model_config.yaml").write_bytes(b"\0\5\26\7")
    os.link(source / "model_config.yaml", source / "a_first_name")
    archive = pack(source, tmp_path / "m.nemo")
    with tarfile.open(archive) as tar:
        assert tar.getmember("./model_config.yaml").islnk()
    same_as(ZARR, archive)


def test_the_latest_iteration_is_the_one_recorded(tmp_path, same_as):
    run = BRIDGE.unpacked(tmp_path / "run")
    shutil.copytree(Reference("bridge-qwen3").path / "iter_0000000", run / "iter_0000900")
    (run / "iter_0000000").rename(run / "iter_0000050")
    (run / "latest_checkpointed_iteration.txt").write_text("50\r\n")
    same_as(BRIDGE, run)


def test_a_folder_of_several_checkpoints_lists_them(tmp_path):
    TRAINED.unpacked(tmp_path / "runs/step=10")
    inside(tmp_path / "runs", ZARR.path, "final.nemo")
    with pytest.raises(ConfigError, match=r"2 checkpoints.*\n.*runs/final.nemo\n.*runs/step=10"):
        convert(tmp_path / "runs", tmp_path / "out")


@pytest.mark.parametrize("nest", [None, "cfg", "model"])
@pytest.mark.parametrize(
    ("name", "weights"), [(ZARR.name, "model_weights"), ("nemo1-llama-ckpt", "model_weights.ckpt")]
)
def test_bare_weights_take_a_training_config(name, weights, nest, tmp_path, same_as):
    source = Reference(name).unpacked(tmp_path / "source")
    bare = (source / weights).rename(tmp_path / f"megatron_gpt--step=9-{weights}")
    with pytest.raises(ConfigError, match="--training-config"):
        convert(bare, tmp_path / "out")
    recorded = yaml.safe_load((source / "model_config.yaml").read_text())
    (tmp_path / "hparams.yaml").write_text(yaml.safe_dump({nest: recorded} if nest else recorded))
    same_as(Reference(name), bare, training_config=tmp_path / "hparams.yaml", tokenizer=next(source.glob("*.model")))


def test_a_repository_with_the_tokenizer_beside_the_nemo_file(tmp_path, same_as):
    repository = inside(
        shutil.copytree(NAMED_TOKENIZER.tokenizer, tmp_path / "repository"), NAMED_TOKENIZER.path, "m.nemo"
    )
    snapshot = symlinked(repository, tmp_path)
    same_as(NAMED_TOKENIZER, snapshot)
    same_as(NAMED_TOKENIZER, snapshot / "m.nemo")


def test_a_repository_of_hugging_face_files_with_a_nemo_folder(tmp_path, same_as):
    repository = convert(NAMED_TOKENIZER.path, tmp_path / "repository", tokenizer=NAMED_TOKENIZER.tokenizer)
    with pytest.raises(UnsupportedError, match="already a Hugging Face model"):
        convert(repository, tmp_path / "out")
    inside(repository / "nemo", NAMED_TOKENIZER.path, "m.nemo")
    snapshot = symlinked(repository, tmp_path)
    assert locate(str(snapshot), accept_hugging_face=True).hugging_face
    assert NAMED_TOKENIZER.logit_error(convert(snapshot, tmp_path / "out")) < 1e-3


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Puts a folder into an offline Hub cache, under a repository's name."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add(repository, folder):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        shutil.copytree(folder, home / "snapshots" / ("a" * 40))
        (home / "refs").mkdir()
        (home / "refs/main").write_text("a" * 40)

    return add


@pytest.mark.parametrize("location", ["some-org/model", "hf://some-org/model", "hf://some-org/model@main/m.nemo"])
def test_a_hub_id_and_the_tokenizer_that_it_names_come_from_the_hub_cache(location, hub_cache, tmp_path, same_as):
    with pytest.raises(ConfigError, match="Cannot fetch some-org/model"):
        convert(location, tmp_path / "out")
    hub_cache("some-org/model", inside(tmp_path / "repository", NAMED_TOKENIZER.path, "m.nemo"))
    with pytest.raises(ConfigError, match=r"only names its tokenizer.*--tokenizer"):
        convert(location, tmp_path / "out")
    hub_cache("example-org/tiny-llama-3.1", NAMED_TOKENIZER.tokenizer)
    same_as(NAMED_TOKENIZER, location)


def test_a_mistyped_path_gets_the_nearest_name(tmp_path):
    inside(tmp_path / "models", ZARR.path, "llama.nemo")
    with pytest.raises(ConfigError, match=r"Did you mean 'llama\.nemo'"):
        convert(tmp_path / "models/lama.nemo", tmp_path / "out")


def test_s3_files_and_folders(s3, same_as, tmp_path):
    s3.put(str(ZARR.path), "models/mon modèle.nemo")
    s3.put(str(TRAINED.path), "models/run", recursive=True)
    same_as(ZARR, "s3://models/mon modèle.nemo")
    same_as(TRAINED, "s3://models/run/weights/")
    with pytest.raises(ConfigError, match="does not exist"):
        convert("s3://models/absent.nemo", tmp_path / "out")


def test_a_hugging_face_folder_on_s3_is_copied_once(s3, tmp_path):
    original = convert(ZARR.path, tmp_path / "original")
    s3.put(str(original), "models/hf", recursive=True)
    first, second = (Cache(tmp_path / "cache").prepare("s3://models/hf", ConversionOptions()) for _ in range(2))
    assert (first.converted, second.converted) == (True, False)
    assert contents(second.folder) == contents(original)


def test_remote_reads_are_parallel(s3, same_as, tmp_path, monkeypatch):
    s3.put(str(ZARR.unpacked(tmp_path / "source")), "models/run", recursive=True)
    cat_file, two_at_once, met = type(s3)._cat_file, asyncio.Barrier(2), []

    async def meet_another_reader(self, path, start, end):
        if path.endswith(("word_embeddings.weight/0.0", "linear_qkv.layer_norm_weight/0.0")):
            met.append(await asyncio.wait_for(two_at_once.wait(), 60))
        return await cat_file(self, path, start=start, end=end)

    type(s3).clear_instance_cache()
    monkeypatch.setattr(type(s3), "_cat_file", meet_another_reader)
    same_as(ZARR, "s3://models/run")
    assert sorted(met) == [0, 1]
