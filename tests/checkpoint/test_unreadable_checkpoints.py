"""A checkpoint whose files are not what they should be is refused by name, never with a traceback."""

import random

import pytest

from nemoserve import convert
from nemoserve.errors import NemoserveError
from tests.support.references import BRIDGE, TRAINED, ZARR, edit_config, pack
from tests.support.refused_conversions import LFS_POINTER, PER_RANK, QWEN, ZARR_FC1, assert_refused


@pytest.fixture
def folder_of_notes(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "notes.txt").touch()
    return folder


def test_a_folder_that_holds_no_checkpoint_is_refused(folder_of_notes):
    assert_refused(folder_of_notes, "holds no NeMo checkpoint")


def test_an_archive_that_holds_no_checkpoint_is_refused(folder_of_notes, tmp_path):
    assert_refused(pack(folder_of_notes, tmp_path / "m.nemo"), "holds no NeMo checkpoint")


def test_a_megatron_checkpoint_with_neither_a_config_nor_args_is_refused(tmp_path):
    source = BRIDGE.unpacked(tmp_path / "source")
    (source / "iter_0000000/run_config.yaml").unlink()
    assert_refused(source, "no training config", "--training-config")


def test_a_tokenizer_file_outside_the_checkpoint_is_refused(tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    edit_config(source, tokenizer={"library": "sentencepiece", "model": "nemo:../../etc/hostname"})
    assert_refused(source, "does not hold it")


@pytest.mark.parametrize(
    ("reference", "pattern"),
    [(TRAINED, "weights/__0_0.distcp"), (ZARR, f"{ZARR_FC1}/0.1.0"), (ZARR, "*.model"), (PER_RANK, "mp_rank_01/*")],
)
def test_a_git_lfs_pointer_in_place_of_a_file_is_refused(reference, pattern, tmp_path):
    source = reference.unpacked(tmp_path / "source")
    next(source.glob(pattern)).write_text(LFS_POINTER)
    assert_refused(source, "Git LFS pointer")


@pytest.mark.parametrize(
    ("reference", "pattern"),
    [
        (QWEN, "weights/.metadata"),
        (QWEN, "context/model.yaml"),
        (QWEN, "context/nemo_tokenizer/tokenizer_config.json"),
        (PER_RANK, "mp_rank_01/model_weights.ckpt"),
        (ZARR, f"{ZARR_FC1}/.zarray"),
        (ZARR, "*.model"),
    ],
)
def test_random_damage_is_never_a_traceback(reference, pattern, tmp_path):
    source = reference.unpacked(tmp_path / "source")
    path = next(source.glob(pattern))
    sound = path.read_bytes()
    # A file's structure is at its start. Damage to the values of weights would go unnoticed.
    bytes_at_risk = min(len(sound), 2500 if "ckpt" in pattern else 9000)
    generator = random.Random(0)
    refusals = 0
    for _ in range(25):
        damaged = bytearray(sound)
        damaged[generator.randrange(bytes_at_risk)] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            convert(source, tmp_path / "out")
        except NemoserveError:
            refusals += 1
    assert refusals > 0, "No damage was noticed, so the test shows nothing."
