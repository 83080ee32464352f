"""Converting NeMo-Aligner's reward models. transformers runs the layers, and the head is applied by hand."""

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.manual import code_blocks
from tests.support.references import edit_config, read_json, run_cli
from tests.support.refused_conversions import assert_refused
from tests.support.rewards import CHAT, RANKER, STEERLM, recorded_scores, scored

REWARD_MODELS = pytest.mark.parametrize("reference", [RANKER, STEERLM], ids=lambda reference: reference.name)
WEIGHTS = [0, 0, 0, 0, 0.3, 0.74, 0.46, 0.47, -0.33]


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@REWARD_MODELS
def test_it_is_detected_and_gives_aligners_scores(reference, tmp_path, capsys):
    out = convert(reference.path, tmp_path, tokenizer=reference.tokenizer)
    assert read_json(out / "nemoserve.json")["task"] == "reward"
    assert_near(scored(out, reference), recorded_scores(reference))
    status, printed = run_cli(capsys, "verify", reference.path, out)
    assert status == 0, printed


@REWARD_MODELS
def test_a_text_and_a_chat_get_aligners_token_ids(reference, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(convert(reference.path, tmp_path, tokenizer=reference.tokenizer))
    prompts = reference.expected["prompts"]
    assert [tokenizer.encode(prompt["prompt"]) for prompt in prompts] == [prompt["input_ids"] for prompt in prompts]
    assert tokenizer.apply_chat_template(CHAT, return_dict=False) == prompts[0]["input_ids"]


def test_with_add_bos_a_text_and_a_chat_both_get_one(tmp_path):
    out = convert(RANKER.path, tmp_path, tokenizer=RANKER.tokenizer, overrides={"add_bos": True})
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = RANKER.expected["prompts"][0]
    expected = [RANKER.expected["bos_token_id"], *prompt["input_ids"]]
    assert tokenizer.encode(prompt["prompt"]) == tokenizer.apply_chat_template(CHAT, return_dict=False) == expected


@pytest.mark.parametrize("weights", [WEIGHTS, None], ids=["weighted", "the mean"])
def test_attributes_are_merged(weights, tmp_path):
    regression = {"num_attributes": 9, "merge_attributes": True, "attribute_weights": weights}
    out = STEERLM.converted_with(tmp_path, regression=regression)
    assert_near(scored(out, STEERLM), recorded_scores(STEERLM) @ torch.tensor(weights or [1 / 9] * 9)[:, None])
    assert read_json(out / "config.json")["id2label"] == {"0": "reward"}


@pytest.mark.parametrize("enable", [True, False])
def test_scores_are_standardised_if_that_is_on(enable, tmp_path):
    out = RANKER.converted_with(tmp_path, reward_standardization={"enable": enable, "mean": -1.5, "std": 0.25})
    raw = recorded_scores(RANKER)
    assert_near(scored(out, RANKER), (raw + 1.5) / 0.25 if enable else raw)


def test_the_manuals_overrides_merge_and_then_standardise(tmp_path):
    (example,) = code_blocks("docs/rewards.md", "yaml")
    out = convert(STEERLM.path, tmp_path, overrides=yaml.safe_load(example)["args"]["overrides"])
    assert_near(scored(out, STEERLM), (recorded_scores(STEERLM) @ torch.tensor(WEIGHTS)[:, None] - 1.2) / 0.8)


def test_rope_scaling_is_left_out_as_aligner_does_unless_the_user_asks(tmp_path):
    def scaling(**overrides):
        out = convert(RANKER.path, tmp_path, tokenizer=RANKER.tokenizer, overrides=overrides)
        return read_json(out / "config.json")["rope_scaling"]

    assert scaling() is None
    assert scaling(scale_positional_embedding=True)["rope_type"] == "llama3"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"use_avg_pool": True}, "use_avg_pool"),
        ({"output_sequence": True}, "output_sequence"),
        ({"target": "nemo_aligner.models.nlp.gpt.megatron_gpt_critic.MegatronGPTCriticModel"}, "a critic"),
        ({"regression": {"num_attributes": 5}}, "rm_head.weight"),
        ({"regression": {"num_attributes": 9, "merge_attributes": True, "attribute_weights": [1]}}, "1 weights for 9"),
        ({"reward_standardization": {"enable": True, "mean": None, "std": 1}}, "reward_standardization.mean"),
        ({"reward_standardization": {"enable": True, "mean": 0, "std": 0}}, "above 0"),
    ],
)
def test_what_would_give_other_scores_is_refused(changes, expected, tmp_path):
    assert_refused(edit_config(STEERLM.unpacked(tmp_path / "source"), **changes), expected)
