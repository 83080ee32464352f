"""No request and no adapter harms an engine or another's answer. On two real engines, which start at once."""

import asyncio
import os
from typing import NamedTuple

import orjson
import pytest
import pytest_asyncio
import torch
from safetensors.torch import save_file

from nemoserve import AsyncEngine, convert
from nemoserve.adapters.base import AdapterBase
from nemoserve.errors import ArgumentError
from nemoserve.protocol.calls import whole_answer
from tests.local.asking import text_from
from tests.support.references import ATLAS, Reference

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODELS = {"full attention": ATLAS, "sliding window": Reference("nemo2-mistral-window")}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
COMPLETION = {"prompt": "x", "max_tokens": 2}
ODD_VALUES = (1, -1, "x", 1e308, -1e308, [1], ["x"], [[]], [{}], {"type": 1}, {"json": 1})


class Started(NamedTuple):
    engines: dict[str, AsyncEngine]
    changed_variables: set[str]  # Those of the environment that differ from before the start.


def overflowing_adapter(reference, folder):
    """Writes an adapter whose weights are finite, but whose product is not."""
    module = "model.layers.0.self_attn.v_proj"
    rows, columns = AdapterBase.from_folder(convert(reference.path, folder / "base")).modules[module]
    adapter = folder / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (adapter / "adapter_config.json").write_bytes(orjson.dumps(config))
    weights = {
        f"base_model.model.{module}.lora_A.weight": torch.full((8, columns), 1e25),
        f"base_model.model.{module}.lora_B.weight": torch.full((rows, 8), 1e25),
    }
    save_file(weights, adapter / "adapter_model.safetensors")
    return adapter


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(tmp_path_factory):
    engines = {}
    for name, reference in MODELS.items():
        folder = tmp_path_factory.mktemp("hostile")
        engines[name] = AsyncEngine.from_checkpoint(
            reference.path,
            dtype="float32",
            cache_dir=folder / "cache",
            adapters={"overflowing": overflowing_adapter(reference, folder)},
            engine={"kv_cache_memory_bytes": 2**21},  # So few blocks that each is soon used again.
        )
    before = dict(os.environ)
    try:
        await asyncio.gather(*(engine.start() for engine in engines.values()))
        yield Started(engines, {name for name, _ in before.items() ^ os.environ.items()})
    finally:
        for engine in engines.values():
            await engine.close()


async def ask(engine, path, body):
    """Returns the status and the text that an HTTP client would get."""
    try:
        status, answer = await whole_answer(engine._running.ask(path, body, None))
    except ArgumentError as refusal:
        return 400, str(refusal)
    return status, answer.decode()


@pytest.mark.parametrize("name", MODELS)
async def test_engines_that_start_at_once_each_give_their_reference(started, name):
    case = MODELS[name].expected["prompts"][0]
    assert await text_from(started.engines[name], case["input_ids"]) == case["greedy_text"]


async def test_engines_that_start_at_once_leave_the_environment_as_it_was(started):
    assert started.changed_variables == set()


@pytest.mark.parametrize("name", MODELS)
async def test_an_adapter_that_overflows_as_it_runs_changes_no_other_answer(started, name):
    engine = started.engines[name]
    case = MODELS[name].expected["prompts"][0]
    status, _ = await whole_answer(engine._running.ask("/v1/completions", COMPLETION | {"logprobs": 1}, "overflowing"))
    assert status == 400, "the adapter does not overflow"  # vLLM will not write NaN as JSON.

    overflowing = [text_from(engine, [5 + number] * 60, 20, end_id=-1, adapter="overflowing") for number in range(24)]
    answer_meanwhile, *_ = await asyncio.gather(text_from(engine, case["input_ids"]), *overflowing)
    answers_afterwards = await asyncio.gather(*(text_from(engine, case["input_ids"]) for _ in range(24)))
    assert answer_meanwhile == case["greedy_text"]
    assert set(answers_afterwards) == {case["greedy_text"]}


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/completions", COMPLETION), ("/v1/chat/completions", CHAT)], ids=["completion", "chat"]
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [5] * 1025}, "allowed_token_ids"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1,024"),
        ({"stop_token_ids": list(range(3, 131)), "min_tokens": 1}, "stop_token_ids"),
        ({"bad_words": ["7" * 1100]}, "bad_words"),
        ({"structured_outputs": 1}, "must be an object"),
        ({"use_beam_search": True, "length_penalty": -1e308}, "length_penalty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_vllm_would_not_survive_or_not_explain_gets_400(started, fields, cause, stream, path, body):
    status, answer = await ask(started.engines["full attention"], path, body | fields | {"stream": stream})
    assert status == 400, answer
    assert cause in answer


async def test_a_grammar_that_cannot_end_gets_400(started):
    body = COMPLETION | {"structured_outputs": {"grammar": "root ::= root"}}
    status, answer = await ask(started.engines["full attention"], "/v1/completions", body)
    assert status == 400
    assert "every rule of it can end" in answer


@pytest.mark.slow
async def test_no_field_of_vllms_schemas_gets_500_for_an_odd_value(started):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    engine = started.engines["full attention"]
    failures = []
    for path, schema, body in (
        ("/v1/completions", CompletionRequest, COMPLETION),
        ("/v1/completions", CompletionRequest, COMPLETION | {"use_beam_search": True, "n": 2}),
        ("/v1/chat/completions", ChatCompletionRequest, CHAT),
    ):
        for field in schema.model_fields:
            answers = await asyncio.gather(*(ask(engine, path, body | {field: value}) for value in ODD_VALUES))
            failures += [(path, field, answer) for status, answer in answers if status >= 500]
    assert failures == []
