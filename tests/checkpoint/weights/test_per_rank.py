"""Megatron-LM's per-rank files, in layouts that no reference has. Each is cut from a reference's own tensors."""

import re
from collections import defaultdict

import pytest
import torch

from nemoserve import convert
from tests.support.megatron_weights import stored_tensors, without_weights
from tests.support.references import Reference, edit_config
from tests.support.refused_conversions import assert_refused

EXPERTS = Reference("bridge-qwen3-moe-ep2")
SIX_LAYERS = Reference("bridge-gemma3")
MAMBA = Reference("bridge-nemotron-h-tp2")


def shard_of(name, tensor, rank, ranks):
    if "linear_fc1.weight" in name:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    if re.search(r"linear_(proj|fc2)\.weight", name):
        return tensor.chunk(ranks, dim=1)[rank].clone()
    if re.search(r"(word_embeddings|output_layer|linear_qkv)\.weight", name):
        return tensor.chunk(ranks)[rank].clone()
    return tensor


def save(home, files):
    for folder, content in files.items():
        (home / folder).mkdir()
        torch.save(dict(content), home / folder / "model_optim_rng.pt")


def save_with_expert_ranks(folder, expert_name):
    """Two tensor-parallel ranks, each twice over with two of the four experts."""
    files = defaultdict(lambda: {"model": {}})
    for name, tensor in stored_tensors(EXPERTS).items():
        match = re.fullmatch(r"(.*\.experts)\.(\d)\.(\w+)\.weight", name)
        for rank in range(2):
            for expert_rank in [int(match[2]) // 2] if match else range(2):
                key = expert_name.format(match[1], int(match[2]) % 2, match[3]) if match else name
                files[f"mp_rank_{rank:02}_{expert_rank:03}"]["model"][key] = shard_of(name, tensor, rank, 2)
    save(without_weights(EXPERTS, folder), files)
    return edit_config(folder, tensor_model_parallel_size=2, expert_tensor_parallel_size=2)


@pytest.mark.parametrize(
    "expert_name", ["{0}.local_experts.{1}.{2}.weight", "{0}.{2}.weight{1}"], ids=["one by one", "grouped"]
)
def test_experts_are_gathered_from_their_ranks(expert_name, tmp_path):
    source = save_with_expert_ranks(tmp_path / "source", expert_name)
    assert EXPERTS.logit_error(convert(source, tmp_path / "out")) < 1e-3


def test_experts_that_are_split_otherwise_than_the_rest_are_refused(tmp_path):
    source = save_with_expert_ranks(tmp_path / "source", "{0}.{2}.weight{1}")
    assert_refused(edit_config(source, expert_tensor_parallel_size=1), "experts", "torch_dist")


@pytest.mark.parametrize(
    "places",
    [
        [(0, "model")] * 1 + [(1, "model")] * 5,
        [(0, "model0")] * 2 + [(1, "model0")] * 1 + [(0, "model1")] * 1 + [(1, "model1")] * 2,
    ],
    ids=["uneven stages", "uneven virtual stages"],
)
def test_layers_are_numbered_by_what_each_stage_holds(places, tmp_path):
    """`places` has the stage and the state dict of each layer."""
    files = defaultdict(lambda: defaultdict(dict))
    for name, tensor in stored_tensors(SIX_LAYERS).items():
        stage, state_dict = places[0] if name.startswith("embedding") else places[-1]
        if match := re.search(r"layers\.(\d)", name):
            stage, state_dict = places[int(match[1])]
            name = name.replace(match[0], f"layers.{int(match[1]) - places.index((stage, state_dict))}")
        files[f"mp_rank_00_{stage:03}"][state_dict][name] = tensor
    save(without_weights(SIX_LAYERS, tmp_path / "source"), files)
    assert SIX_LAYERS.logit_error(convert(tmp_path / "source", tmp_path / "out")) < 1e-3


def mamba_state_dict():
    """A file has whole what a distributed checkpoint stores in pieces."""
    tensors = stored_tensors(MAMBA)
    for first in [name for name in tensors if name.endswith(".x")]:
        whole = first.removesuffix(".x")
        names = [f"{whole}.{piece}" for piece in ("z", "x", "B", "C", "dt")]
        tensors[whole] = torch.cat([tensors.pop(name) for name in names if name in tensors])
    return {"model": tensors}


def test_mamba_converts_from_one_rank(tmp_path):
    save(without_weights(MAMBA, tmp_path / "source"), {"mp_rank_00": mamba_state_dict()})
    assert MAMBA.logit_error(convert(tmp_path / "source", tmp_path / "out")) < 1e-3


def test_mamba_is_refused_from_several_ranks(tmp_path):
    save(without_weights(MAMBA, tmp_path / "source"), dict.fromkeys(["mp_rank_00", "mp_rank_01"], mamba_state_dict()))
    assert_refused(tmp_path / "source", "in_proj", "torch_dist")
