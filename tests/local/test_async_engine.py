"""Generating with `AsyncEngine`, on real vLLM. The tests share one engine."""

import asyncio

import psutil
import pytest
import pytest_asyncio

from nemoserve import AsyncEngine
from nemoserve.checkpoint.source import locate
from nemoserve.errors import ArgumentError, EngineError
from nemoserve.protocol.calls import EngineStats
from tests.local.asking import text_from, tokens_from, tokens_of_request
from tests.support.ray_cluster import PATIENCE_S, titled
from tests.support.references import LORA, ZARR

pytestmark = pytest.mark.asyncio(loop_scope="module")

FIRST = ZARR.expected["prompts"][0]
TUNED = LORA.expected["prompts"][0]
PROMPT_IDS = FIRST["input_ids"]
GREEDY_IDS = FIRST["greedy_ids"]
BATCH_SIZE = 4
ENDLESS_LENGTH = 100_000
ENDLESS = {"max_new_tokens": ENDLESS_LENGTH, "end_id": -1}
IDLE = EngineStats(running=0, waiting=0, kv_cache_usage=0)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_engine(tmp_path_factory):
    engine = AsyncEngine.from_checkpoint(
        ZARR.path,
        dtype="float32",
        adapters={"tuned": LORA.path},
        overrides={"seq_length": 2**17},
        cache_dir=tmp_path_factory.mktemp("cache"),
        engine={"max_num_seqs": BATCH_SIZE},
    )
    yield engine
    await engine.close()


@pytest_asyncio.fixture(loop_scope="module")
async def engine(shared_engine):
    """The shared engine, running. It is started anew only after a test has closed it."""
    await shared_engine.start()
    return shared_engine


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_calls_at_once_each_give_their_reference(engine):
    base_calls = [text_from(engine, case["prompt"], adapter=None) for case in ZARR.expected["prompts"]]
    *base_answers, tuned_answer = await asyncio.gather(*base_calls, text_from(engine, TUNED["prompt"], adapter="tuned"))
    assert base_answers == [case["greedy_text"] for case in ZARR.expected["prompts"]]
    assert tuned_answer == TUNED["greedy_text"]


async def test_an_answer_is_streamed_in_pieces(engine):
    pieces = [piece async for piece in engine.generate(FIRST["prompt"], 16)]
    assert len(pieces) > 1


async def test_without_streaming_an_answer_comes_in_one_piece(engine):
    pieces = [piece async for piece in engine.generate(FIRST["prompt"], 16, streaming=False)]
    assert pieces == [FIRST["greedy_text"]]


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_request_id_gives_the_answer_in_token_ids(engine, streaming):
    assert await tokens_from(engine, PROMPT_IDS, streaming=streaming) == GREEDY_IDS


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_id_of_a_finished_request_is_refused(engine, streaming):
    request_id = engine.add_request(PROMPT_IDS, 2, streaming=streaming)
    await tokens_of_request(engine, request_id)
    with pytest.raises(ArgumentError, match=f"no request {request_id}"):
        await engine.get_response(request_id)


async def test_end_id_ends_the_answer(engine):
    assert await tokens_from(engine, PROMPT_IDS, end_id=GREEDY_IDS[3]) == GREEDY_IDS[:4]


async def test_min_length_puts_off_the_end(engine, judge):
    answer = await tokens_from(engine, PROMPT_IDS, end_id=GREEDY_IDS[3], min_length=8)
    assert answer == judge.tokens(PROMPT_IDS, 16, eos_token_id=GREEDY_IDS[3], min_new_tokens=8)
    assert answer != GREEDY_IDS[:4]


async def test_beam_search_finds_what_transformers_finds(engine, judge):
    answer = await tokens_from(engine, PROMPT_IDS, beam_width=4)
    assert answer == judge.tokens(PROMPT_IDS, 16, num_beams=4)
    assert answer != GREEDY_IDS


async def test_the_seed_decides_a_sampled_answer(engine):
    answer = await tokens_from(engine, PROMPT_IDS, temperature=2, seed=1)
    assert await tokens_from(engine, PROMPT_IDS, temperature=2, seed=1) == answer
    assert await tokens_from(engine, PROMPT_IDS, temperature=2, seed=2) != answer


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-6}], ids=["top_k", "top_p"])
async def test_sampling_from_one_candidate_is_greedy(engine, limit):
    assert await tokens_from(engine, PROMPT_IDS, temperature=2, **limit) == GREEDY_IDS


@pytest.mark.parametrize("ask", [text_from, tokens_from])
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
async def test_errors_are_raised_in_the_caller(engine, ask, options, cause):
    arguments = {"prompt": "x"} | options
    with pytest.raises(ArgumentError, match=cause):
        await ask(engine, **arguments)


async def test_when_a_place_in_a_full_batch_frees_up_the_more_urgent_request_gets_it(engine):
    request_ids = [engine.add_request("x", **ENDLESS) for _ in range(BATCH_SIZE - 1)]
    to_be_cancelled = asyncio.create_task(text_from(engine, "x", ENDLESS_LENGTH, end_id=-1))
    await until(lambda: engine.stats().running == BATCH_SIZE)

    request_ids.append(engine.add_request("x", priority=5, **ENDLESS))
    await until(lambda: engine.stats().waiting == 1)
    urgent = asyncio.create_task(text_from(engine, FIRST["prompt"], priority=1))
    await until(lambda: engine.stats().waiting == 2)
    assert 0 < engine.stats().kv_cache_usage < 1

    to_be_cancelled.cancel()
    assert await asyncio.wait_for(urgent, PATIENCE_S) == FIRST["greedy_text"]

    for request_id in request_ids:
        engine.abort(request_id)
    await until(lambda: engine.stats() == IDLE)


async def test_leaving_the_loop_aborts_the_request(engine):
    async for _ in engine.generate("x", **ENDLESS):
        await until(lambda: engine.stats().running == 1)
        break
    await until(lambda: engine.stats() == IDLE)


async def test_a_dead_engine_is_an_error(engine):
    try:
        stream = engine.generate("x", **ENDLESS)
        await anext(stream)
        (core,) = titled(psutil.Process(), "VLLM::EngineCore")
        core.kill()
        with pytest.raises(EngineError):
            [piece async for piece in stream]
        with pytest.raises(EngineError):
            await text_from(engine, "x")
    finally:
        await engine.close()  # So that the next test gets a new one.


@pytest.mark.slow
async def test_a_hugging_face_folder_streams_whole_characters():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", accept_hugging_face=True).name
    async with AsyncEngine.from_hf_dir(folder) as engine:
        text = await text_from(engine, "龍🦊 " * 5 + "龍🦊", 40, stop=["🦊 龍🦊 "])
    assert text == " 龍"
