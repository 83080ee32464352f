"""A checkpoint whose tensors are not those that its config calls for is refused by name."""

import shutil

import pytest

from tests.support.references import ZARR, edit_config
from tests.support.refused_conversions import ZARR_FC1, assert_refused


def test_a_tensor_that_no_rule_claims_is_refused(tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    shutil.copytree(source / ZARR_FC1, source / "model_weights/model.decoder.layers.mlp.mystery.weight")
    assert_refused(source, "No rule", "model.decoder.layers.mlp.mystery.weight")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ffn_hidden_size": 128}, ["linear_fc1.weight", "[384, 128]", "[256, 128]"]),
        ({"num_query_groups": 4}, ["linear_qkv.weight"]),
        ({"num_layers": 1}, ["No rule", "decoder.layers.1"]),
        ({"num_layers": 3}, ["decoder.layers.2", "missing"]),
        ({"num_layers": 10**12}, ["num_layers", "10,000"]),
    ],
)
def test_a_config_whose_sizes_disagree_with_the_tensors_is_refused(changes, expected, tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, *expected)
