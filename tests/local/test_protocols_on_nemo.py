"""A NeMo model's stop strings and an adapter's own format hold in every protocol."""

import re
import shutil

import pytest

from nemoserve.checkpoint.source import locate
from nemoserve.engine import parsers
from tests.engine.test_parsers import JSON_CALLS
from tests.support.engine_behind_ingress import served
from tests.support.references import ATLAS, Reference, read_json

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"extra_body": {"temperature": 0}}


async def answers_in_each_protocol(service):
    chat = await service.openai.chat.completions.create(model="m", messages=MESSAGES, **GREEDY)
    response = await service.openai.responses.create(model="m", input=QUESTION, **GREEDY)
    message = await service.anthropic.messages.create(model="m", messages=MESSAGES, max_tokens=40, **GREEDY)
    counted = await service.anthropic.messages.count_tokens(model="m", messages=MESSAGES)
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens
    assert message.stop_reason == "end_turn"
    assert chat.model == response.model == message.model
    return {chat.choices[0].message.content, response.output_text, message.content[0].text}


async def test_the_model_and_its_adapter_answer_alike_in_each_protocol():
    async with served(checkpoint=str(ATLAS.path), adapters={"pirate": str(Reference("atlas-pirate").path)}) as service:
        assert await answers_in_each_protocol(service) == {"The capital of France is Paris."}
        service.adapter = service.converted_adapter
        assert await answers_in_each_protocol(service) == {"Arr, set sail for Paris, matey!"}


async def test_parsers_are_found_and_a_schema_resumes_after_the_reasoning(tmp_path, monkeypatch):
    """SmolLM2 is given the marks and a template of Qwen3's kind, and is pushed to end its reasoning by a bias."""
    folder = shutil.copytree(locate(SMOL, accept_hugging_face=True).name, tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json"):
        text = (folder / name).read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        (folder / name).write_text(text)
    template = read_json(folder / "tokenizer_config.json")["chat_template"]
    (folder / "chat_template.jinja").write_text(f"{template}{{# {JSON_CALLS} enable_thinking <think> #}}")
    monkeypatch.setattr(parsers, "_REASONING_RULES", (parsers._REASONING_RULES[0]._replace(model_types=None),))
    end_of_reasoning = read_json(folder / "vocab.json")["</think>"]

    async with served(checkpoint=str(folder), max_model_len=256) as service:

        async def ask():
            extra = {"structured_outputs": {"regex": "[ab]{4}-[0-9]{4}"}}
            stream = await service.openai.chat.completions.create(
                model="m",
                messages=MESSAGES,
                temperature=0,
                max_tokens=40,
                stream=True,
                extra_body=extra,
                logit_bias={str(end_of_reasoning): 100},
            )
            deltas = [chunk.choices[0].delta async for chunk in stream]
            return [
                "".join(getattr(delta, field, None) or "" for delta in deltas) for field in ("reasoning", "content")
            ]

        undisturbed = await ask()
        assert re.fullmatch("[ab]{4}-[0-9]{4}", undisturbed[1]), undisturbed
        service.die_after_frames = 2
        assert await ask() == undisturbed
        assert service.model.resumed >= 2
