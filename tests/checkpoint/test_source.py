"""In whatever form a checkpoint lies on the disk, it is found and converts to the same bytes."""

import os
import shutil
import tarfile

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.errors import ConfigError, UnsupportedError
from tests.checkpoint.folders import as_hub_snapshot, folder_with_copy
from tests.support.references import BRIDGE, TRAINED, ZARR, Reference, pack

ONLY_NAMES_ITS_TOKENIZER = Reference("nemo1-llama31-torchdist")

# Each form is a reference checkpoint, and a function from its unpacked folder to the location that a user gives.
FORMS = {
    "unpacked": (ZARR, lambda source, tmp: source),
    "its weights folder": (ZARR, lambda source, tmp: source / "model_weights"),
    "its config file": (ZARR, lambda source, tmp: source / "model_config.yaml"),
    "gzip": (ZARR, lambda source, tmp: pack(source, tmp / "m.nemo", mode="w:gz")),
    "under a top folder": (ZARR, lambda source, tmp: pack(source, tmp / "m.nemo", top="my model")),
    "upper case, spaces, accents": (ZARR, lambda source, tmp: pack(source, tmp / "Mon modèle [v2].NEMO")),
    "the only file of a folder": (
        ZARR,
        lambda source, tmp: folder_with_copy(tmp / "run/checkpoints", ZARR.path, "M.Nemo").parent,
    ),
    "a tar of a .nemo": (
        ZARR,
        lambda source, tmp: pack(folder_with_copy(tmp / "d", ZARR.path, "m.nemo"), tmp / "d.tgz", mode="w:gz"),
    ),
    "an unpacked snapshot": (ZARR, as_hub_snapshot),
    "weights/": (TRAINED, lambda source, tmp: f"{source}/weights/"),
    "a tar of NeMo 2": (TRAINED, lambda source, tmp: pack(source, tmp / "m.tar", top="checkpoint")),
    "a gzip of NeMo 2": (TRAINED, lambda source, tmp: pack(source, tmp / "m.tar.gz", mode="w:gz")),
    "a NeMo 2 snapshot": (TRAINED, as_hub_snapshot),
    "an iteration": (BRIDGE, lambda source, tmp: source / "iter_0000000"),
    "a tar of Bridge": (BRIDGE, lambda source, tmp: pack(source, tmp / "m.tar", top="run")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_converts_to_the_same_bytes(form, tmp_path, assert_converts_like):
    reference, make_location = FORMS[form]
    source = reference.unpacked(tmp_path / "source")
    assert_converts_like(reference, make_location(source, tmp_path))


def test_nothing_is_written_beside_the_source(tmp_path, assert_converts_like):
    folder = folder_with_copy(tmp_path / "source", __file__, "note")
    archive = pack(TRAINED.unpacked(tmp_path / "unpacked"), folder / "m.nemo", mode="w:gz")
    folder.chmod(0o555)
    modified_before = folder.stat().st_mtime_ns
    assert_converts_like(TRAINED, archive)
    assert folder.stat().st_mtime_ns == modified_before


def test_an_archive_may_hold_hard_links_and_macos_metadata(tmp_path, assert_converts_like):
    source = ZARR.unpacked(tmp_path / "source")
    (source / "._model_config.yaml").write_bytes(b"\0\5\26\7")
    os.link(source / "model_config.yaml", source / "a_first_name")
    archive = pack(source, tmp_path / "m.nemo")
    with tarfile.open(archive) as tar:
        assert tar.getmember("./model_config.yaml").islnk()
    assert_converts_like(ZARR, archive)


def test_a_run_folder_means_the_iteration_that_it_records_as_latest(tmp_path, assert_converts_like):
    run = BRIDGE.unpacked(tmp_path / "run")
    shutil.copytree(Reference("bridge-qwen3").path / "iter_0000000", run / "iter_0000900")
    (run / "iter_0000000").rename(run / "iter_0000050")
    (run / "latest_checkpointed_iteration.txt").write_text("50\r\n")
    assert_converts_like(BRIDGE, run)


def test_a_folder_of_several_checkpoints_is_refused_with_a_list_of_them(tmp_path):
    TRAINED.unpacked(tmp_path / "runs/step=10")
    folder_with_copy(tmp_path / "runs", ZARR.path, "final.nemo")
    with pytest.raises(ConfigError, match=r"2 checkpoints.*\n.*runs/final.nemo\n.*runs/step=10"):
        convert(tmp_path / "runs", tmp_path / "out")


@pytest.mark.parametrize("path_in_snapshot", ["", "m.nemo"])
def test_a_tokenizer_beside_the_nemo_file_is_used(path_in_snapshot, tmp_path, assert_converts_like):
    repository = shutil.copytree(ONLY_NAMES_ITS_TOKENIZER.tokenizer, tmp_path / "repository")
    shutil.copy(ONLY_NAMES_ITS_TOKENIZER.path, repository / "m.nemo")
    snapshot = as_hub_snapshot(repository, tmp_path)
    assert_converts_like(ONLY_NAMES_ITS_TOKENIZER, snapshot / path_in_snapshot)


@pytest.fixture
def hugging_face_model(tmp_path):
    return convert(ONLY_NAMES_ITS_TOKENIZER.path, tmp_path / "repository", tokenizer=ONLY_NAMES_ITS_TOKENIZER.tokenizer)


def test_a_hugging_face_model_is_not_converted(hugging_face_model, tmp_path):
    with pytest.raises(UnsupportedError, match="already a Hugging Face model"):
        convert(hugging_face_model, tmp_path / "out")


def test_a_hugging_face_model_with_a_nemo_folder_can_be_served_or_converted(hugging_face_model, tmp_path):
    folder_with_copy(hugging_face_model / "nemo", ONLY_NAMES_ITS_TOKENIZER.path, "m.nemo")
    snapshot = as_hub_snapshot(hugging_face_model, tmp_path)
    assert locate(str(snapshot), accept_hugging_face=True).hugging_face
    assert ONLY_NAMES_ITS_TOKENIZER.logit_error(convert(snapshot, tmp_path / "out")) < 1e-3
