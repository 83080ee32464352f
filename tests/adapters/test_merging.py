"""What a model takes from an adapter that is merged into it. The logits are checked beside each adapter format."""

from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.references import LORA, ZARR, edit_config


def test_a_merged_model_takes_the_adapters_prompt_format(tmp_path):
    data = {"train_ds": {"prompt_template": "Q: {input} A: {output}", "add_bos": True}}
    adapter = edit_config(LORA.unpacked(tmp_path / "adapter"), data=data)
    tokenizer = AutoTokenizer.from_pretrained(convert(ZARR.path, tmp_path / "out", merge=adapter))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "x"}], tokenize=False)
    assert prompt == "<s>Q: x A:"
