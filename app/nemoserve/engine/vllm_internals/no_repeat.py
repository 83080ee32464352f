"""NeMo's `no_repeat_ngram_size`, which vLLM lacks.

Each token is an engine request of its own, in which the tokens that may not follow are banned. A logits processor
would be quicker, but it is set for a whole engine, where it rules out speculative decoding.
"""

import math
from contextlib import aclosing

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from nemoserve.engine.requests.banned_tokens import banned_tokens
from nemoserve.engine.vllm_internals.continuation import GenerateRequest, Outputs, generate_after
from nemoserve.engine.vllm_internals.sampler_limits import MAX_BIASED_TOKENS
from nemoserve.protocol.sampling import NO_REPEAT_NGRAM_SIZE


async def generate_without_repeats(engine: AsyncLLM, request: GenerateRequest, ngram_size: int) -> Outputs:
    """Yields an output for each token, for `as_one_answer` to join."""
    params = request.params
    if params.structured_outputs:
        raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} cannot be combined with structured output.")
    bad_words = _tokenized_bad_words(engine, params)
    prompt_ids = request.prompt["prompt_token_ids"]
    max_tokens = min(params.max_tokens, engine.model_config.max_model_len - len(prompt_ids))
    answer_ids: list[int] = []
    while True:
        banned = banned_tokens(prompt_ids, answer_ids, ngram_size, bad_words)
        output = await _next_token(engine, request, answer_ids, _logit_bias(engine, params, banned))
        (completion,) = output.outputs
        answer_ids += completion.token_ids
        if completion.finish_reason == "length" and len(answer_ids) < max_tokens:  # Only the one-token request ended.
            completion.finish_reason = None
            output.finished = False
        yield output


def _tokenized_bad_words(engine: AsyncLLM, params: SamplingParams) -> list[list[int]]:
    tokenized = params.clone()
    tokenized.update_from_tokenizer(engine.tokenizer)
    return tokenized.bad_words_token_ids or []


def _logit_bias(engine: AsyncLLM, params: SamplingParams, banned: set[int]) -> dict[int, float]:
    """Returns the request's own logit bias, with the banned tokens added."""
    bias: dict[int, float] = (params.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
    if len(bias) > MAX_BIASED_TOKENS:
        raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} would ban over {MAX_BIASED_TOKENS} tokens. Raise it.")
    if len(bias) >= engine.model_config.get_vocab_size():
        raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} leaves no token to choose. Raise it.")
    return bias


async def _next_token(
    engine: AsyncLLM, request: GenerateRequest, answer_ids: list[int], logit_bias: dict[int, float]
) -> RequestOutput:
    params = request.params
    is_first_token = not answer_ids
    outputs = generate_after(
        engine,
        request,
        answer_ids,
        max_tokens=1,
        min_tokens=1 if len(answer_ids) < params.min_tokens else 0,
        logit_bias=logit_bias or None,
        bad_words=[],  # They are in the logit bias, since vLLM would not look for their beginnings in the prompt.
        prompt_logprobs=params.prompt_logprobs if is_first_token else None,
        skip_reading_prefix_cache=params.skip_reading_prefix_cache if is_first_token else False,
        seed=None if params.seed is None else hash((params.seed, len(answer_ids))),  # A new draw for each token.
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    async with aclosing(outputs):
        (only_output,) = [output async for output in outputs]
    return only_output
