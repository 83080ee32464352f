"""Weights that are incomplete, or stored in FP8, are refused by name."""

import os
import shutil

import pytest
import torch

from benchmarks.megatron_writer import write_torch_dist
from tests.checkpoint.weights.torch_metadata import edited_metadata
from tests.support.references import TRAINED, ZARR
from tests.support.refused_conversions import PER_RANK, QWEN, ZARR_FC1, assert_refused


@pytest.mark.parametrize(
    ("reference", "path", "expected"),
    [
        (ZARR, f"{ZARR_FC1}/1.2.0", "1.2.0 is missing"),
        (ZARR, f"{ZARR_FC1}/.zarray", "linear_fc1.weight is missing"),
        (TRAINED, "weights/__1_0.distcp", "__1_0.distcp"),
        (TRAINED, "weights/.metadata", "hidden files"),
        (PER_RANK, "mp_rank_00/model_weights.ckpt", "rank 0"),
        (PER_RANK, "mp_rank_01/model_weights.ckpt", "shard is missing"),
    ],
)
def test_a_missing_chunk_or_shard_is_refused(reference, path, expected, tmp_path):
    source = reference.unpacked(tmp_path / "source")
    (source / path).unlink()
    assert_refused(source, expected)


@pytest.mark.parametrize(("reference", "path"), [(QWEN, "weights/__0_1.distcp"), (ZARR, f"{ZARR_FC1}/0.0.0")])
def test_a_truncated_shard_is_refused(reference, path, tmp_path):
    source = reference.unpacked(tmp_path / "source")
    os.truncate(source / path, 5000)
    assert_refused(source, "truncated")


@pytest.mark.parametrize("copies_of_first_chunk", [1, 2], ids=["gap", "overlap"])
def test_chunks_that_do_not_cover_their_tensor_are_refused(copies_of_first_chunk, tmp_path):
    source = QWEN.unpacked(tmp_path / "source")
    with edited_metadata(source) as metadata:
        entry = metadata.state_dict_metadata["module.decoder.layers.mlp.linear_fc2.weight"]
        entry.chunks = entry.chunks[:1] * copies_of_first_chunk
    assert_refused(source, "linear_fc2.weight", "do not cover")


def test_fp8_weights_in_torch_dist_are_refused(tmp_path):
    source = TRAINED.unpacked(tmp_path / "source")
    shutil.rmtree(source / "weights")
    weight = torch.zeros(2, 128, 128, dtype=torch.float8_e4m3fn)
    write_torch_dist(source / "weights", [("module.decoder.layers.self_attention.linear_proj.weight", weight)])
    assert_refused(source, "FP8", "linear_proj.weight")


def test_fp8_weights_in_a_per_rank_file_are_refused(tmp_path):
    source = PER_RANK.unpacked(tmp_path / "source")
    weight = torch.zeros(8, 8, dtype=torch.float8_e4m3fn)
    torch.save({"model.output_layer.weight": weight}, source / "mp_rank_00/model_weights.ckpt")
    assert_refused(source, "FP8")
