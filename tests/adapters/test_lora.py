"""LoRA adapters, against what NeMo's own LoRA layers computed."""

import json
import re
import shutil

import pytest
import torch
import yaml
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.megatron_writer import write_torch_dist
from nemoserve import convert
from nemoserve.errors import NemoserveError, OutputError
from tests.support.references import (
    ATLAS,
    CHECKPOINTS,
    LORA,
    LORA_TP2,
    TRAINED,
    ZARR,
    Reference,
    contents,
    edit_adapter_weights,
    edit_config,
    logits,
    run_cli,
)

ADAPTERS = [
    Reference(path.parent.name) for path in sorted(CHECKPOINTS.glob("*/expected.json")) if '"base"' in path.read_text()
]
INPUT_IDS = torch.arange(3, 403, 10)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


def save_peft(base, folder, config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    model.save_pretrained(folder)
    return folder


def test_no_reference_is_passed_over():
    assert len(ADAPTERS) == 7


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda each: each.name)
def test_reference_gives_its_logits_in_peft_and_merged(adapter, tmp_path, capsys):
    source, tokenizer = adapter.base.path, adapter.base.tokenizer
    base = convert(source, tmp_path / "base", tokenizer=tokenizer)
    out = convert(adapter.path, tmp_path / "adapter", base=source, tokenizer=tokenizer)
    assert adapter.logit_error(base, out) < 1e-3
    assert adapter.logit_error(base) > 0.1
    merged = convert(source, tmp_path / "merged", merge=adapter.path, tokenizer=tokenizer)
    assert adapter.logit_error(merged) < 1e-3
    assert run_cli(capsys, "verify", adapter.path, out, "--base", base)[0] == 0
    assert run_cli(capsys, "verify", source, merged, "--merge", adapter.path)[0] == 0


def test_the_commands(tmp_path, capsys):
    assert run_cli(capsys, "convert", LORA.path, tmp_path / "adapter", "--base", ZARR.path)[0] == 0
    assert json.loads(run_cli(capsys, "inspect", LORA.path, "--base", ZARR.path, "--json")[1])["rank"] == 8
    assert (
        run_cli(capsys, "convert", ZARR.path, tmp_path / "merged", "--merge", tmp_path / "adapter", "--dtype", "bf16")[
            0
        ]
        == 0
    )
    assert {tensor.dtype for tensor in load_file(next((tmp_path / "merged").glob("*.safetensors"))).values()} == {
        torch.bfloat16
    }
    assert "--merge" in run_cli(capsys, "verify", ZARR.path, tmp_path / "merged")[1]
    assert "differs" in run_cli(capsys, "verify", ZARR.path, tmp_path / "merged", "--merge", LORA_TP2.path)[1]


def test_the_base_is_not_replaced_by_its_adapter(tmp_path):
    base = convert(ZARR.path, tmp_path / "base")
    with pytest.raises(OutputError, match="also an input"):
        convert(LORA.path, base, base=base)


def test_a_base_that_transformers_saved(base, tmp_path):
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "saved")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "saved")
    assert LORA.logit_error(base, convert(LORA.path, tmp_path / "out", base=tmp_path / "saved")) < 1e-3
    with pytest.raises(NemoserveError, match="rope_theta"):
        convert(edit_config(LORA.unpacked(tmp_path / "a"), rotary_base=5), tmp_path / "b", base=tmp_path / "saved")


def test_a_subset_of_modules_and_layers(base, tmp_path):
    def kept(key):
        return ".1.self_attention.adapter_layer.lora_kqv" in key or ".0.mlp.adapter_layer.lora_4htoh" in key

    subset = edit_adapter_weights(
        LORA.unpacked(tmp_path / "a"), lambda state: {k: v for k, v in state.items() if kept(k)}
    )
    zeroed = edit_adapter_weights(
        LORA.unpacked(tmp_path / "b"), lambda state: {k: v * kept(k) for k, v in state.items()}
    )
    found, expected = (logits(base, INPUT_IDS, convert(each, each / "out", base=base)) for each in (subset, zeroed))
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, logits(base, INPUT_IDS), atol=0.01)


@pytest.mark.parametrize("virtual", [False, True])
def test_pipeline_stages(virtual, base, tmp_path):
    """The reference's two layers, as two stages or as one stage's two virtual ones."""
    source = LORA_TP2.unpacked(tmp_path / "source")
    for rank in range(2):
        state = torch.load(source / f"mp_rank_0{rank}/model_weights.ckpt")
        layers = [
            {k.replace(f"layers.{n}.", "layers.0."): v for k, v in state.items() if f"layers.{n}." in k}
            for n in range(2)
        ]
        shutil.rmtree(source / f"mp_rank_0{rank}")
        for stage, content in enumerate([{"model_0": layers[0], "model_1": layers[1]}] if virtual else layers):
            (folder := source / f"tp_rank_0{rank}_pp_rank_00{stage}").mkdir()
            torch.save(content, folder / "model_weights.ckpt")
    edit_config(source, pipeline_model_parallel_size=1 if virtual else 2)
    assert LORA_TP2.logit_error(base, convert(source, tmp_path / "out", base=base)) < 1e-3
    if not virtual:
        for folder in source.glob("*pp_rank_001"):
            shutil.rmtree(folder)
        with pytest.raises(NemoserveError, match="pipeline stage 1 is missing"):
            convert(source, tmp_path / "out", base=base)


@pytest.mark.parametrize("parts", ["qkv", "qv"])
@pytest.mark.parametrize("tp", [1, 2])
def test_nemo2_canonical_qkv_is_added_rank_by_rank(tp, parts, tmp_path):
    source = edit_config(Reference("nemo2-lora-tp2").unpacked(tmp_path / "source"), tensor_model_parallel_size=tp)
    shutil.rmtree(source / "weights")
    torch.manual_seed(0)
    widths = {"q": 128, "k": 64, "v": 64}
    a, b = {part: torch.randn(2, 8, 128) for part in parts}, {part: torch.randn(2, widths[part], 8) for part in parts}
    name = "module.decoder.layers.self_attention.linear_qkv.adapter.adapter_{}.linear_{}.weight"
    write_torch_dist(
        source / "weights", [(name.format(p, side), each[p]) for p in parts for side, each in (("in", a), ("out", b))]
    )
    out = convert(source, tmp_path / "out", base=TRAINED.path)

    updates = [2 * b[part][1] @ a[part][1] if part in parts else torch.zeros(widths[part], 128) for part in "qkv"]
    fused = torch.cat([update.chunk(tp)[rank] for rank in range(tp) for update in updates]).view(2, 4, 32, 128)
    weights, config = (
        load_file(out / "adapter_model.safetensors"),
        json.loads((out / "adapter_config.json").read_text()),
    )
    for part, expected in (("q", fused[:, :2]), ("k", fused[:, 2]), ("v", fused[:, 3])):
        key = f"base_model.model.model.layers.1.self_attn.{part}_proj.lora_{{}}.weight"
        found = (
            weights[key.format("B")] @ weights[key.format("A")] if key.format("A") in weights else torch.zeros(64, 128)
        )
        torch.testing.assert_close(found * config["lora_alpha"] / config["r"], expected.reshape(-1, 128))


@pytest.mark.parametrize(
    "options", [{"target_modules": "all-linear"}, {"use_rslora": True, "layers_to_transform": [1]}]
)
def test_a_peft_folder_is_taken_as_it_is(options, base, tmp_path):
    source = save_peft(base, tmp_path / "source", LoraConfig(r=4, lora_alpha=7, init_lora_weights=False, **options))
    expected = logits(base, INPUT_IDS, source)
    assert torch.equal(logits(base, INPUT_IDS, convert(source, tmp_path / "out", base=base)), expected)
    torch.testing.assert_close(
        logits(convert(ZARR.path, tmp_path / "merged", merge=source), INPUT_IDS), expected, atol=1e-3, rtol=0
    )


def test_a_converted_adapter_keeps_its_prompt_format_when_converted_again(tmp_path):
    once = convert(Reference("atlas-json").path, tmp_path / "once", base=ATLAS.path)
    twice = convert(once, tmp_path / "twice", base=ATLAS.path)
    assert contents(once) | {"nemoserve.json": b""} == contents(twice) | {"nemoserve.json": b""}
    assert json.loads((twice / "prompt_format.json").read_text())["stops"][0] == "\n<extra_id_1>"


def test_a_merged_model_takes_the_adapters_prompt_format(tmp_path):
    data = {"train_ds": {"prompt_template": "Q: {input} A: {output}", "add_bos": True}}
    merged = convert(ZARR.path, tmp_path / "out", merge=edit_config(LORA.unpacked(tmp_path / "adapter"), data=data))
    assert (
        AutoTokenizer.from_pretrained(merged).apply_chat_template([{"role": "user", "content": "x"}], tokenize=False)
        == "<s>Q: x A:"
    )


def test_the_bases_corrections_apply_to_its_adapter(tmp_path):
    base = convert(ZARR.path, tmp_path / "base", overrides={"rotary_base": 777})
    assert (convert(LORA.path, tmp_path / "out", base=base) / "adapter_config.json").exists()


def refusal(adapter, base, tmp_path):
    with pytest.raises(NemoserveError) as refused:
        convert(adapter, tmp_path / "refused", base=base)
    assert not (tmp_path / "refused").exists()
    return str(refused.value)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft": {"peft_scheme": "ptuning"}}, "P-tuning"),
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
def test_a_recorded_setting_that_is_refused(changes, expected, base, tmp_path):
    assert re.search(expected, refusal(edit_config(LORA.unpacked(tmp_path / "source"), **changes), base, tmp_path))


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
)
def test_weights_that_are_refused(change, expected, base, tmp_path):
    assert expected in refusal(edit_adapter_weights(LORA.unpacked(tmp_path / "source"), change), base, tmp_path)


def test_another_tokenizer_is_refused(base, tmp_path):
    source = LORA.unpacked(tmp_path / "source")
    shutil.copy(CHECKPOINTS / "nemo2-gemma/checkpoint/context/tokenizer.model", next(source.glob("*.model")))
    assert "another tokenizer" in refusal(source, base, tmp_path)

    named = Reference("nemo1-lora-canonical")
    other = edit_config(
        named.unpacked(tmp_path / "named"), tokenizer={"library": "huggingface", "type": "other-org/other"}
    )
    named_base = convert(named.base.path, tmp_path / "base", tokenizer=named.tokenizer)
    assert "other-org/other" in refusal(other, named_base, tmp_path)


def test_dora_is_refused(tmp_path):
    config = Reference("nemo2-lora-tp2").unpacked(tmp_path / "source") / "context/model.yaml"
    document = yaml.safe_load(config.read_text())
    document["model_transform"]["_target_"] = "nemo.collections.llm.peft.dora.DoRA"
    config.write_text(yaml.safe_dump(document))
    assert "DoRA" in refusal(tmp_path / "source", TRAINED.path, tmp_path)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (IA3Config(), "IA3"),
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(alpha_pattern={"q_proj": 1}), "alpha_pattern"),
        (LoraConfig(modules_to_save=["lm_head"]), "modules_to_save"),
        (LoraConfig(target_modules=["embed_tokens"]), "embed_tokens"),
    ],
)
def test_a_peft_adapter_that_is_refused(config, expected, base, tmp_path):
    assert expected in refusal(save_peft(base, tmp_path / "source", config), base, tmp_path)
