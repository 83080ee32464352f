"""`AsyncEngine` on real vLLM. The tests share one engine, and the last of them kills it."""

import asyncio

import psutil
import pytest
import pytest_asyncio

from nemoserve import AsyncEngine
from nemoserve.checkpoint.source import locate
from nemoserve.errors import ArgumentError, ConfigError, EngineError
from tests.support.ray_cluster import PATIENCE_S, titled
from tests.support.references import LORA, ZARR
from tests.support.transformers_answers import Judge

pytestmark = pytest.mark.asyncio(loop_scope="module")

FIRST, TUNED = ZARR.expected["prompts"][0], LORA.expected["prompts"][0]
ENDLESS = {"max_new_tokens": 100_000, "end_id": -1}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(ZARR, tmp_path_factory.mktemp("judge"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tmp_path_factory):
    settings = {"dtype": "float32", "adapters": {"tuned": LORA.path}, "overrides": {"seq_length": 2**17}}
    settings |= {"cache_dir": tmp_path_factory.mktemp("cache"), "engine": {"max_num_seqs": 4}}
    async with AsyncEngine.from_checkpoint(ZARR.path, **settings) as engine:
        yield engine


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def text(engine, prompt, length=16, **options):
    return "".join([piece async for piece in engine.generate(prompt, length, **options)])


async def tokens(engine, prompt, length=16, **options):
    request_id, responses = engine.add_request(prompt, length, **options), []
    while not (responses and responses[-1].finished):
        responses.append(await engine.get_response(request_id))
    return [token for response in responses for token in response.token_ids]


async def test_mistakes_that_need_no_engine(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'dtype'"):
        AsyncEngine.from_checkpoint(ZARR.path, dtyp="float32")
    with pytest.raises(ConfigError, match="autoscaling is for a served model"):
        AsyncEngine.from_checkpoint(ZARR.path, autoscaling={})
    with pytest.raises(ConfigError, match=r"config\.json"):
        AsyncEngine.from_hf_dir(tmp_path)
    with pytest.raises(EngineError, match="async with"):
        AsyncEngine.from_checkpoint(ZARR.path).stats()


async def test_calls_at_once_each_give_their_reference(engine):
    calls = [(each, None) for each in ZARR.expected["prompts"]] + [(TUNED, "tuned")]
    answers = await asyncio.gather(*(text(engine, each["prompt"], adapter=name) for each, name in calls))
    assert answers == [each["greedy_text"] for each, _ in calls]
    assert len([piece async for piece in engine.generate(FIRST["prompt"], 16)]) > 1
    assert [piece async for piece in engine.generate(FIRST["prompt"], 16, streaming=False)] == [FIRST["greedy_text"]]


@pytest.mark.parametrize("streaming", [False, True])
async def test_by_request_id_in_token_ids(engine, streaming):
    assert await tokens(engine, FIRST["input_ids"], streaming=streaming) == FIRST["greedy_ids"]
    with pytest.raises(ArgumentError, match="no request 1"):
        await engine.get_response(1)


async def test_sampling_options(engine, judge):
    prompt, greedy = FIRST["input_ids"], FIRST["greedy_ids"]
    assert await tokens(engine, prompt, end_id=greedy[3]) == greedy[:4]
    longer = await tokens(engine, prompt, end_id=greedy[3], min_length=8)
    assert longer == judge.tokens(prompt, 16, eos_token_id=greedy[3], min_new_tokens=8) != greedy[:4]
    assert await tokens(engine, prompt, beam_width=4) == judge.tokens(prompt, 16, num_beams=4) != greedy
    seeded = [await tokens(engine, prompt, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert await tokens(engine, prompt, temperature=2, top_k=1) == greedy
    assert await tokens(engine, prompt, temperature=2, top_p=1e-6) == greedy


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adapter": "tunde"}, "Did you mean 'tuned'"),
        ({"topk": 3}, "Did you mean 'top_k'"),
        ({"beam_width": 2, "min_length": 3}, "would ignore min_length"),
        ({"prompt": ["a", "b"]}, "one text"),
        ({"prompt": [10**6]}, "vocabulary"),
    ],
)
async def test_errors_are_raised_in_the_caller(engine, options, cause):
    for ask in (text, tokens):
        with pytest.raises(ArgumentError, match=cause):
            await ask(engine, **{"prompt": "x"} | options)


async def test_batching_priority_and_every_way_to_abort(engine):
    ids = [engine.add_request("x", **ENDLESS) for _ in range(3)]
    cancelled = asyncio.create_task(text(engine, "x", 100_000, end_id=-1))
    await until(lambda: engine.stats().running == 4)
    late = engine.add_request("x", priority=5, **ENDLESS)
    await until(lambda: engine.stats().waiting == 1)
    urgent = asyncio.create_task(text(engine, FIRST["prompt"], priority=1))
    await until(lambda: engine.stats().waiting == 2)
    assert 0 < engine.stats().kv_cache_usage < 1
    cancelled.cancel()
    assert await asyncio.wait_for(urgent, PATIENCE_S) == FIRST["greedy_text"]
    for request_id in (*ids, late):
        engine.abort(request_id)
    async for _ in engine.generate("x", **ENDLESS):
        break
    await until(lambda: engine.stats() == (0, 0, 0))


async def test_a_dead_engine_is_an_error(engine):
    stream = engine.generate("x", **ENDLESS)
    await anext(stream)
    (core,) = titled(psutil.Process(), "VLLM::EngineCore")
    core.kill()
    with pytest.raises(EngineError):
        [piece async for piece in stream]
    with pytest.raises(EngineError):
        await text(engine, "x")


@pytest.mark.slow
async def test_a_hugging_face_folder_and_whole_characters():
    async with AsyncEngine.from_hf_dir(
        locate("HuggingFaceTB/SmolLM2-135M-Instruct", accept_hugging_face=True).name
    ) as engine:
        pieces = [piece async for piece in engine.generate("龍🦊 " * 5 + "龍🦊", max_new_tokens=40, stop=["🦊 龍🦊 "])]
    assert "".join(pieces) == " 龍"
