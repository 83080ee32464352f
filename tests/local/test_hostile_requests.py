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
from tests.support.references import ATLAS, Reference

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODELS = {"full attention": ATLAS, "sliding window": Reference("nemo2-mistral-window")}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
COMPLETION = {"prompt": "x", "max_tokens": 2}
ODD_VALUES = (1, -1, "x", 1e308, -1e308, [1], ["x"], [[]], [{}], {"type": 1}, {"json": 1})


class Started(NamedTuple):
    engines: dict[str, AsyncEngine]
    changed_variables: set[str]


def overflowing_adapter(reference, folder):
    """Its weights are finite, but their product is not."""
    module = "model.layers.0.self_attn.v_proj"
    rows, columns = AdapterBase.from_folder(convert(reference.path, folder / "base")).modules[module]
    (adapter := folder / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (adapter / "adapter_config.json").write_bytes(orjson.dumps(config))
    shapes = {"A": (8, columns), "B": (rows, 8)}
    weights = {f"base_model.model.{module}.lora_{side}.weight": torch.full(shapes[side], 1e25) for side in shapes}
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
    try:
        status, answer = await whole_answer(engine._running.ask(path, body, None))
    except ArgumentError as refusal:
        return 400, str(refusal)
    return status, answer.decode()


async def greedy_text(engine, prompt, length=16, **options):
    return "".join([piece async for piece in engine.generate(prompt, length, **options)])


async def test_engines_that_start_at_once_both_answer_and_leave_the_environment_as_it_was(started):
    for name, engine in started.engines.items():
        prompt = MODELS[name].expected["prompts"][0]
        assert await greedy_text(engine, prompt["input_ids"]) == prompt["greedy_text"]
    assert started.changed_variables == set()


@pytest.mark.parametrize("name", MODELS)
async def test_an_adapter_that_overflows_as_it_runs_changes_no_other_answer(started, name):
    engine, prompt = started.engines[name], MODELS[name].expected["prompts"][0]
    status, _ = await whole_answer(engine._running.ask("/v1/completions", COMPLETION | {"logprobs": 1}, "overflowing"))
    assert status == 400  # vLLM will not write NaN as JSON, so the adapter does overflow.
    spoilers = [greedy_text(engine, [5 + number] * 60, 20, end_id=-1, adapter="overflowing") for number in range(24)]
    beside, *_ = await asyncio.gather(greedy_text(engine, prompt["input_ids"]), *spoilers)
    afterwards = await asyncio.gather(*(greedy_text(engine, prompt["input_ids"]) for _ in range(24)))
    assert {beside, *afterwards} == {prompt["greedy_text"]}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("fields", "named"),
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
async def test_what_vllm_would_not_survive_or_not_explain_gets_400(started, fields, named, stream):
    for path, body in (("/v1/completions", COMPLETION), ("/v1/chat/completions", CHAT)):
        status, answer = await ask(started.engines["full attention"], path, body | fields | {"stream": stream})
        assert status == 400, answer
        assert named in answer


async def test_a_grammar_that_cannot_end_gets_400(started):
    body = COMPLETION | {"structured_outputs": {"grammar": "root ::= root"}}
    status, answer = await ask(started.engines["full attention"], "/v1/completions", body)
    assert status == 400
    assert "every rule of it can end" in answer


@pytest.mark.slow
async def test_no_field_of_vllms_schemas_gets_500_for_an_odd_value(started):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    engine, failures = started.engines["full attention"], []
    for path, schema, body in (
        ("/v1/completions", CompletionRequest, COMPLETION),
        ("/v1/completions", CompletionRequest, COMPLETION | {"use_beam_search": True, "n": 2}),
        ("/v1/chat/completions", ChatCompletionRequest, CHAT),
    ):
        for field in schema.model_fields:
            answers = await asyncio.gather(*(ask(engine, path, body | {field: value}) for value in ODD_VALUES))
            failures += [(path, field, answer) for status, answer in answers if status >= 500]
    assert failures == []
