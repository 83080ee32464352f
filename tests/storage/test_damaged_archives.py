"""A `.nemo` archive that is damaged, or that reaches outside itself, is refused by name."""

import io
import shutil
import tarfile

import pytest

from tests.support.references import ZARR, Reference
from tests.support.refused_conversions import LFS_POINTER, assert_refused

GZIP = Reference("nemo1-mistral-zarr-gzip")


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("reference", [ZARR, GZIP], ids=["plain", "gzip"])
@pytest.mark.parametrize("share", [0, 0.0003, 0.3, 0.9])
def test_a_truncated_archive_is_refused(reference, share, archive):
    data = reference.path.read_bytes()
    archive.write_bytes(data[: int(len(data) * share)])
    assert_refused(archive, "truncated")


def test_an_archive_cut_between_two_members_is_refused(archive):
    with tarfile.open(ZARR.path) as whole:
        last_member = whole.getmembers()[-1]
    archive.write_bytes(ZARR.path.read_bytes()[: last_member.offset])
    assert_refused(archive, "truncated")


def test_a_gzip_with_a_wrong_checksum_is_refused(archive):
    data = bytearray(GZIP.path.read_bytes())
    data[-6] ^= 1  # A gzip ends with four bytes of checksum and four of length.
    archive.write_bytes(data)
    assert_refused(archive, "CRC")


def test_a_git_lfs_pointer_in_place_of_the_archive_is_refused(archive):
    archive.write_text(LFS_POINTER)
    assert_refused(archive, "Git LFS pointer", "git lfs pull")


@pytest.mark.parametrize(("name", "link"), [("../escape", ""), ("/escape", ""), ("tokenizer.model", "/etc/hostname")])
def test_a_member_that_leads_outside_its_archive_is_refused(name, link, archive):
    member = tarfile.TarInfo(name)
    member.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
    member.linkname = link
    shutil.copyfile(ZARR.path, archive)
    with tarfile.open(archive, "a") as tar:
        tar.addfile(member, io.BytesIO())
    assert_refused(archive, "outside the archive")


def test_a_huge_size_in_a_tar_header_is_refused(archive):
    member = tarfile.TarInfo("name")
    member.type = tarfile.GNUTYPE_LONGNAME
    member.size = 2**40
    archive.write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    assert_refused(archive, "claims")
