"""A disk that fails is never taken for one that holds nothing, and a missing path gets a hint."""

import errno
import shutil

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.errors import ConfigError, SourceUnavailableError
from tests.support.references import TRAINED, ZARR


@pytest.mark.parametrize("subfolder", ["", "weights"])
@pytest.mark.parametrize(
    ("code", "error", "cause"),
    [(errno.EACCES, ConfigError, "Permission denied"), (errno.EIO, SourceUnavailableError, "Input/output error")],
)
def test_a_folder_that_cannot_be_read_is_reported_with_the_cause(subfolder, code, error, cause, failing_disk):
    with failing_disk(TRAINED.path / subfolder, code), pytest.raises(error, match=cause):
        locate(str(TRAINED.path))


def test_an_unreadable_lost_and_found_folder_is_ignored(failing_disk, tmp_path):
    source = TRAINED.unpacked(tmp_path / "volume")
    (source / "lost+found").mkdir()
    with failing_disk(source / "lost+found", errno.EACCES):
        assert locate(str(source)).name == str(source)


def test_a_mistyped_path_gets_the_nearest_name(tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(ZARR.path, tmp_path / "models/llama.nemo")
    with pytest.raises(ConfigError, match=r"Did you mean 'llama\.nemo'"):
        convert(tmp_path / "models/lama.nemo", tmp_path / "out")
