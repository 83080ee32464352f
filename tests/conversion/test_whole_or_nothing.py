"""A conversion leaves a whole model or nothing, and harms nothing that is in its destination."""

import errno
import fcntl
import os
import shutil
from types import SimpleNamespace

import pytest

from nemoserve import convert
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.errors import CheckpointError, NemoserveError, OutputError
from tests.support.references import TRAINED, ZARR, contents
from tests.support.refused_conversions import assert_refused


@pytest.fixture
def earlier_conversion(tmp_path):
    """A converted folder, to which the user has added a file."""
    out = convert(TRAINED.path, tmp_path / "out")
    (out / "README.md").write_text("mine")
    return out


def test_a_full_disk_is_noticed_before_any_weight_is_read(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(LazyTensor, "read", lambda self: pytest.fail("A weight was read."))
    assert_refused(ZARR.path, "disk space", "1,000 are free")


def test_a_disk_that_fills_up_midway_leaves_no_output(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    assert_refused(ZARR.path, "No space left")


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(OutputError, match="not empty"):
        convert(ZARR.path, tmp_path)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_a_failed_conversion_leaves_an_earlier_one_as_it_was(earlier_conversion):
    before = contents(earlier_conversion)
    with pytest.raises(NemoserveError):
        convert(ZARR.path, earlier_conversion, overrides={"num_layers": 3})
    assert contents(earlier_conversion) == before


def test_a_conversion_replaces_an_earlier_one_but_keeps_the_users_files(earlier_conversion, tmp_path):
    fresh = convert(ZARR.path, tmp_path / "fresh")
    replaced = convert(ZARR.path, earlier_conversion)
    assert contents(replaced) == contents(fresh) | {"README.md": b"mine"}


def test_two_conversions_do_not_share_a_folder(tmp_path):
    other_conversion = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(other_conversion, fcntl.LOCK_EX)
    with pytest.raises(OutputError, match="Another conversion"):
        convert(ZARR.path, tmp_path)
    os.close(other_conversion)


def test_a_source_that_changes_during_the_conversion_is_refused(tmp_path):
    source = shutil.copy(ZARR.path, tmp_path / "source")
    with pytest.raises(CheckpointError, match="changed while"):
        convert(source, tmp_path / "out", progress=lambda done, total: os.utime(source, (1, 1)))
