"""After a swap, each kind of model computes what a fresh start on the new weights does."""

from contextlib import asynccontextmanager

import orjson
import pytest

from nemoserve import convert
from nemoserve.config import ModelArgs
from nemoserve.engine.options import engine_spec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.startup import start_vllm_in_users_program
from nemoserve.protocol.calls import Call, whole_answer
from tests.local.test_families import IN_BFLOAT16
from tests.support.references import Reference
from tests.support.rewards import STEERLM, recorded_scores
from tests.support.training_runs import scramble

pytestmark = pytest.mark.slow

# Each keeps something that it derives from its weights, or has layers of a kind of its own.
KINDS = (
    *("nemo2-llama32-pp2-tied", "nemo2-mixtral-ep2", "bridge-deepseek-v3", "bridge-gpt-oss", "bridge-nemotron-h-tp2"),
    *("bridge-gemma3", "nemo2-gpt", "nemo2-gpt-mix-tp2", "bridge-qwen3-next", "bridge-qwen25-vl"),
)


@asynccontextmanager
async def started_on_other_weights(reference, tmp_path, as_on_a_gpu=False):
    """Yield a function that sends a request, and one that swaps to the reference's own weights."""
    right = convert(reference.path, tmp_path / "right", tokenizer=reference.tokenizer)
    wrong = scramble(right, tmp_path / "wrong")
    dtype = "bfloat16" if reference.name in IN_BFLOAT16 else "float32"
    args = ModelArgs(checkpoint=str(wrong), dtype=dtype, max_model_len=128)
    spec = engine_spec(args, "cpu", wrong, ModelShape.from_folder(wrong), stage_bundles=None)
    engine = await start_vllm_in_users_program(spec, "m", spec.environment)
    engine.rebuilds_to_swap = not as_on_a_gpu
    handler = RequestHandler(engine, spec)

    async def post(path, **body):
        _, answer = await whole_answer(handler.answer(Call(path, orjson.dumps(body), "id")))
        return orjson.loads(answer)

    async def swap():
        await handler.swap_weights(spec.with_weights(right, None))
        assert await engine.answers_finitely()

    try:
        yield post, swap
    finally:
        await engine.close()


@pytest.mark.parametrize(("name", "as_on_a_gpu"), [*((name, False) for name in KINDS), ("nemo2-gpt-mix-tp2", True)])
async def test_a_swap_to_a_reference_gives_its_tokens(name, as_on_a_gpu, tmp_path):
    prompt = Reference(name).expected["prompts"][0]
    body = {"prompt": prompt["input_ids"], "max_tokens": 16, "temperature": 0, "ignore_eos": True}
    async with started_on_other_weights(Reference(name), tmp_path, as_on_a_gpu) as (post, swap):
        before = await post("/v1/completions", **body, return_token_ids=True)
        await swap()
        after = await post("/v1/completions", **body, return_token_ids=True)
    assert before["choices"][0]["token_ids"] != prompt["greedy_ids"]
    assert after["choices"][0]["token_ids"] == prompt["greedy_ids"]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
async def test_a_swap_to_a_reward_model_gives_its_scores(as_on_a_gpu, tmp_path):
    async with started_on_other_weights(STEERLM, tmp_path, as_on_a_gpu) as (post, swap):
        await swap()
        answer = await post("/classify", input=STEERLM.expected["prompts"][0]["input_ids"])
    assert answer["data"][0]["probs"] == pytest.approx(recorded_scores(STEERLM)[0].tolist(), abs=1e-3)
