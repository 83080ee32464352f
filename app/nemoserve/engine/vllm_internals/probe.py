"""Ask an engine one short question, to learn whether its weights give finite numbers."""

import math
import uuid

from vllm import PoolingParams, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

_TEXT = "The quick brown fox"
_MOST_PROMPT_TOKENS = 8
_ANSWER_TOKENS = 2  # The first comes from a prefill, and the second from a decode.


async def probe(engine: AsyncLLM) -> bool:
    """It goes below vLLM's HTTP handlers, which would write a NaN as another number."""
    prompt = {"type": "token", "prompt_token_ids": engine.tokenizer.encode(_TEXT)[:_MOST_PROMPT_TOKENS]}
    request_id = uuid.uuid4().hex
    tasks = await engine.get_supported_tasks()
    if "generate" not in tasks:
        pooled = [output async for output in engine.encode(prompt, PoolingParams(task=tasks[0]), request_id)]
        return bool(pooled[-1].outputs.data.isfinite().all())
    params = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True, temperature=0, logprobs=0, detokenize=False)
    generated = [output async for output in engine.generate(prompt, params, request_id)]
    return math.isfinite(generated[-1].outputs[0].cumulative_logprob)
