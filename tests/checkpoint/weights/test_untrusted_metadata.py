"""What describes the weights is untrusted: it runs no code, reads no other file and claims no memory."""

import json
import pickle

import pytest
import torch

from tests.checkpoint.weights.torch_metadata import edited_metadata
from tests.support.references import ZARR
from tests.support.refused_conversions import PER_RANK, QWEN, ZARR_FC1, MakesFolderWhenLoaded, assert_refused


def test_the_pickle_of_torch_dist_metadata_runs_no_code(tmp_path):
    source = QWEN.unpacked(tmp_path / "source")
    (source / "weights/.metadata").write_bytes(pickle.dumps(MakesFolderWhenLoaded(tmp_path / "ran")))
    assert_refused(source, "posix.mkdir", "not run")
    assert not (tmp_path / "ran").exists()


def test_the_pickle_in_a_per_rank_file_runs_no_code(tmp_path):
    source = PER_RANK.unpacked(tmp_path / "source")
    torch.save({"model.x": MakesFolderWhenLoaded(tmp_path / "ran")}, source / "mp_rank_00/model_weights.ckpt")
    assert_refused(source, "posix.mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["../context/model.yaml", "/etc/hostname"])
def test_a_relative_path_that_leaves_its_folder_is_refused(path, tmp_path):
    source = QWEN.unpacked(tmp_path / "source")
    with edited_metadata(source) as metadata:
        for storage in metadata.storage_data.values():
            storage.relative_path = path
    assert_refused(source, "relative_path", "outside")


@pytest.mark.parametrize(
    "claim", [{"shape": [10**12, 384, 128]}, {"shape": [2, 384, 10**12], "chunks": [1, 96, 10**12]}]
)
def test_a_huge_size_in_a_zarr_header_is_refused(claim, tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    header = source / ZARR_FC1 / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | claim))
    assert_refused(source, "linear_fc1.weight")


def test_a_huge_size_in_torch_dist_metadata_is_refused(tmp_path):
    source = QWEN.unpacked(tmp_path / "source")
    with edited_metadata(source) as metadata:
        entry = metadata.state_dict_metadata["module.output_layer.weight"]
        entry.size = entry.chunks[0].sizes = torch.Size([10**12, 128])
    assert_refused(source, "claims the shape")


@pytest.mark.parametrize(
    "data",
    [b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b"."],
    ids=["memo index", "bytearray length"],
)
def test_a_huge_size_in_a_pickle_is_refused(data, tmp_path):
    source = QWEN.unpacked(tmp_path / "source")
    (source / "weights/.metadata").write_bytes(data)
    assert_refused(source, "damaged")
