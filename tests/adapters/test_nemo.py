"""NeMo's LoRA adapters, against what NeMo's own LoRA layers computed."""

import json
import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from benchmarks.megatron_writer import write_torch_dist
from nemoserve import convert
from nemoserve.errors import NemoserveError
from tests.support.references import (
    CHECKPOINTS,
    LORA,
    LORA_TP2,
    TRAINED,
    Reference,
    edit_adapter_weights,
    edit_config,
    logits,
    run_cli,
)

REFERENCES = [Reference(path.parent.name) for path in sorted(CHECKPOINTS.glob("*/expected.json"))]
ADAPTERS = [reference for reference in REFERENCES if "base" in reference.expected and reference.name != "nemo1-ptuning"]
MERGED_ONLY = {"nemo2-dora": "DoRA", "bridge-dora": "DoRA", "bridge-lora-moe-ep2": "LoRA on experts"}
SERVED_LIVE = [adapter for adapter in ADAPTERS if adapter.name not in MERGED_ONLY]
NEMO2_LORA = Reference("nemo2-lora-tp2")  # For TRAINED.
INPUT_IDS = torch.arange(3, 403, 10)[None]


def test_no_reference_is_passed_over():
    assert len(ADAPTERS) == 11


@pytest.mark.parametrize("adapter", SERVED_LIVE, ids=lambda adapter: adapter.name)
def test_a_reference_gives_its_logits_in_peft(adapter, tmp_path, capsys):
    tokenizer = adapter.base.tokenizer
    base = convert(adapter.base.path, tmp_path / "base", tokenizer=tokenizer)
    out = convert(adapter.path, tmp_path / "adapter", base=adapter.base.path, tokenizer=tokenizer)
    assert adapter.logit_error(base, out) < 1e-3
    assert adapter.logit_error(base) > 0.1, "the base alone gives these logits, so they prove nothing"
    status, printed = run_cli(capsys, "verify", adapter.path, out, "--base", base)
    assert status == 0, printed


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: adapter.name)
def test_a_reference_gives_its_logits_when_merged(adapter, tmp_path, capsys):
    merged = convert(adapter.base.path, tmp_path / "merged", merge=adapter.path, tokenizer=adapter.base.tokenizer)
    assert adapter.logit_error(merged) < 1e-3
    status, printed = run_cli(capsys, "verify", adapter.base.path, merged, "--merge", adapter.path)
    assert status == 0, printed


def test_an_adapter_on_some_modules_and_layers_equals_one_that_is_zero_on_the_rest(base, tmp_path):
    def is_kept(key):
        return ".1.self_attention.adapter_layer.lora_kqv" in key or ".0.mlp.adapter_layer.lora_4htoh" in key

    def logits_after(change, name):
        source = edit_adapter_weights(LORA.unpacked(tmp_path / name), change)
        return logits(base, INPUT_IDS, convert(source, tmp_path / f"{name}-out", base=base))

    subset = logits_after(lambda state: {key: value for key, value in state.items() if is_kept(key)}, "subset")
    zeroed = logits_after(lambda state: {key: value * is_kept(key) for key, value in state.items()}, "zeroed")
    torch.testing.assert_close(subset, zeroed)
    assert not torch.allclose(subset, logits(base, INPUT_IDS), atol=0.01), "the subset changes nothing"


def layer_as_the_first(state, layer):
    """One layer's tensors, numbered from 0 as a pipeline stage numbers its own."""
    prefix = f"layers.{layer}."
    return {key.replace(prefix, "layers.0."): value for key, value in state.items() if prefix in key}


def split_into_stages(folder, *, virtual):
    """Unpack LORA_TP2 with its two layers as two pipeline stages, or as two virtual stages of one."""
    source = LORA_TP2.unpacked(folder)
    for rank in range(2):
        state = torch.load(source / f"mp_rank_0{rank}/model_weights.ckpt")
        shutil.rmtree(source / f"mp_rank_0{rank}")
        first, second = layer_as_the_first(state, 0), layer_as_the_first(state, 1)
        stages = [{"model_0": first, "model_1": second}] if virtual else [first, second]
        for stage, content in enumerate(stages):
            stage_folder = source / f"tp_rank_0{rank}_pp_rank_00{stage}"
            stage_folder.mkdir()
            torch.save(content, stage_folder / "model_weights.ckpt")
    return edit_config(source, pipeline_model_parallel_size=1 if virtual else 2)


@pytest.mark.parametrize("virtual", [False, True])
def test_pipeline_stages_are_joined(virtual, base, tmp_path):
    source = split_into_stages(tmp_path / "source", virtual=virtual)
    assert LORA_TP2.logit_error(base, convert(source, tmp_path / "out", base=base)) < 1e-3


def test_a_missing_pipeline_stage_is_refused(base, tmp_path):
    source = split_into_stages(tmp_path / "source", virtual=False)
    for folder in source.glob("*pp_rank_001"):
        shutil.rmtree(folder)
    with pytest.raises(NemoserveError, match="pipeline stage 1 is missing"):
        convert(source, tmp_path / "out", base=base)


# The sizes of TRAINED and its adapter.
LAYERS = 2
HIDDEN_SIZE = 128
HEAD_SIZE = 32
KV_GROUPS = 2
HEADS_PER_GROUP = 4  # Two of Q, then one of K and one of V.
QKV_WIDTHS = {"q": 128, "k": 64, "v": 64}
LORA_RANK = 8
LORA_SCALE = 2


def write_unfused_qkv_adapter(folder, parts):
    """Write random adapters for these of Q, K and V. Returns the update that each of the three makes in layer 1."""
    torch.manual_seed(0)
    updates = {part: torch.zeros(width, HIDDEN_SIZE) for part, width in QKV_WIDTHS.items()}
    all_a = {part: torch.randn(LAYERS, LORA_RANK, HIDDEN_SIZE) for part in parts}
    tensors = []
    for part, a in all_a.items():
        b = torch.randn(LAYERS, QKV_WIDTHS[part], LORA_RANK)
        module = f"module.decoder.layers.self_attention.linear_qkv.adapter.adapter_{part}"
        tensors += [(f"{module}.linear_in.weight", a), (f"{module}.linear_out.weight", b)]
        updates[part] = LORA_SCALE * b[1] @ a[1]
    write_torch_dist(folder, tensors)
    return updates


def converted_update(adapter, part):
    """What a converted adapter adds to Q, K or V in layer 1."""
    weights = load_file(adapter / "adapter_model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    module = f"base_model.model.model.layers.1.self_attn.{part}_proj"
    if f"{module}.lora_A.weight" not in weights:
        return torch.zeros(QKV_WIDTHS[part], HIDDEN_SIZE)
    product = weights[f"{module}.lora_B.weight"] @ weights[f"{module}.lora_A.weight"]
    return product * config["lora_alpha"] / config["r"]


@pytest.mark.parametrize("parts", ["qkv", "qv"])
@pytest.mark.parametrize("tp", [1, 2])
def test_nemo2_canonical_qkv_is_added_rank_by_rank(tp, parts, tmp_path):
    source = edit_config(NEMO2_LORA.unpacked(tmp_path / "source"), tensor_model_parallel_size=tp)
    shutil.rmtree(source / "weights")
    updates = write_unfused_qkv_adapter(source / "weights", parts)
    out = convert(source, tmp_path / "out", base=TRAINED.path)

    # Each rank adds its [q; k; v] to rows that the model reads group by group.
    fused = torch.cat([update.chunk(tp)[rank] for rank in range(tp) for update in updates.values()])
    heads = fused.view(KV_GROUPS, HEADS_PER_GROUP, HEAD_SIZE, HIDDEN_SIZE)
    for part, expected in (("q", heads[:, :2]), ("k", heads[:, 2]), ("v", heads[:, 3])):
        torch.testing.assert_close(converted_update(out, part), expected.reshape(-1, HIDDEN_SIZE))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft": {"peft_scheme": "ia3"}}, "IA3"),
        ({"peft": {"peft_scheme": "adapter"}}, "uses adapter"),
        ({"peft": {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 8, "weight_tying": True}}}, "weight_tying"),
        ({"peft": {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 4}}}, r"calls for \[4, "),
        ({"peft": None}, "a whole model"),
        ({"rotary_base": 500000}, "rope_theta is 500000.0 in the adapter and 10000.0 in the base"),
        ({"scale_positional_embedding": True}, "rope_scaling"),
        ({"num_layers": 3}, "num_hidden_layers"),
        ({"window_size": [8, 0]}, "window_size"),
    ],
)
def test_a_setting_that_cannot_be_served_on_the_base_is_refused(changes, expected, base, refusal, tmp_path):
    source = edit_config(LORA.unpacked(tmp_path / "source"), **changes)
    assert re.search(expected, refusal(source, base))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda state: {key.replace("layers.1.", "layers.2."): value for key, value in state.items()},
            "model.layers.2",
        ),
        (lambda state: dict(list(state.items())[1:]), "lacks its other matrix"),
        (lambda state: state | {"model.output_layer.weight": torch.ones(4, 4)}, "No rule claims model.output_layer"),
        (lambda state: {key: value[:4] for key, value in state.items()}, "shapes"),
        (lambda state: {}, "no LoRA weights"),
    ],
    ids=["a layer too many", "a lone matrix", "a stray tensor", "wrong shapes", "empty"],
)
def test_weights_that_do_not_fit_are_refused(change, expected, base, refusal, tmp_path):
    source = edit_adapter_weights(LORA.unpacked(tmp_path / "source"), change)
    assert expected in refusal(source, base)


def test_an_adapter_that_holds_another_tokenizer_is_refused(base, refusal, tmp_path):
    source = LORA.unpacked(tmp_path / "source")
    shutil.copy(CHECKPOINTS / "nemo2-gemma/checkpoint/context/tokenizer.model", next(source.glob("*.model")))
    assert "another tokenizer" in refusal(source, base)


def test_an_adapter_that_names_another_tokenizer_is_refused(refusal, tmp_path):
    reference = Reference("nemo1-lora-canonical")
    base = convert(reference.base.path, tmp_path / "base", tokenizer=reference.tokenizer)
    other_tokenizer = {"library": "huggingface", "type": "other-org/other"}
    source = edit_config(reference.unpacked(tmp_path / "source"), tokenizer=other_tokenizer)
    assert "other-org/other" in refusal(source, base)


@pytest.mark.parametrize("name", MERGED_ONLY)
def test_an_adapter_that_can_only_be_merged_is_refused_with_that_remedy(name, refusal):
    message = refusal(Reference(name).path, Reference(name).base.path)
    assert MERGED_ONLY[name] in message
    assert "`merge`" in message


def test_a_dora_without_its_row_lengths_is_refused(refusal, tmp_path):
    source = NEMO2_LORA.unpacked(tmp_path / "source")
    config_file = source / "context/model.yaml"
    config = yaml.safe_load(config_file.read_text())
    config["model_transform"]["_target_"] = "nemo.collections.llm.peft.dora.DoRA"
    config_file.write_text(yaml.safe_dump(config))
    assert "DoRA" in refusal(source, TRAINED.path)
