"""Continues an answer from the tokens that it has so far, and makes the result look like one uninterrupted answer.

The tokens so far go into the prompt of a new engine request. They are also given to the HTTP handler again, in the same
outputs as the first time. That restores its parsers, and text that was held back for a stop string or a character.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

from vllm import SamplingParams
from vllm.inputs.engine import TokensInput
from vllm.logprobs import Logprob, LogprobsOnePosition
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemoserve.engine.vllm_internals.resumed_grammars import ANSWERED_TOKENS
from nemoserve.protocol.calls import Resumption

Outputs = AsyncGenerator[RequestOutput, None]


class GenerateRequest(NamedTuple):
    """The arguments with which an HTTP handler called `AsyncLLM.generate`."""

    prompt: TokensInput
    params: SamplingParams
    request_id: str
    other_arguments: dict[str, object]


def generate_after(engine: AsyncLLM, request: GenerateRequest, answer_ids: list[int], **overrides: object) -> Outputs:
    """Generates the tokens that follow `answer_ids`. `overrides` replace fields of the sampling parameters.

    Text and stop strings are left to `as_one_answer`.
    """
    params = request.params.clone()
    params.max_tokens = request.params.max_tokens - len(answer_ids)
    params.min_tokens = max(0, request.params.min_tokens - len(answer_ids))
    params.stop = []
    params.detokenize = request.params.logprobs is not None or request.params.prompt_logprobs is not None
    if params.structured_outputs:
        params.extra_args = {**(params.extra_args or {}), ANSWERED_TOKENS: len(answer_ids)}
    for name, value in overrides.items():
        setattr(params, name, value)

    prompt = {key: value for key, value in request.prompt.items() if key != "prompt"}  # That text lacks the answer.
    prompt["prompt_token_ids"] = request.prompt["prompt_token_ids"] + answer_ids
    outputs: Outputs = engine.generate_once(prompt, params, request.request_id, **request.other_arguments)
    return outputs


async def as_one_answer(
    engine: AsyncLLM, request: GenerateRequest, outputs: Outputs, resumption: Resumption | None = None
) -> Outputs:
    """Rewrites the outputs of `generate_after` into those that the original request would have had."""
    params = request.params
    prompt_ids = request.prompt["prompt_token_ids"]
    is_streamed = params.output_kind == RequestOutputKind.DELTA
    detokenizer = _new_detokenizer(engine, request)
    if resumption:
        for output in _earlier_outputs(request, resumption, detokenizer):
            yield output
            await asyncio.sleep(0)  # A long answer must not hold up the other streams.
    yielded_count = len(detokenizer.output_token_ids)
    logprobs: list[LogprobsOnePosition] = []
    prompt_logprobs = None
    async with aclosing(outputs):
        async for output in outputs:
            (completion,) = output.outputs
            stop_string = detokenizer.update(list(completion.token_ids), completion.finish_reason == "stop")
            if stop_string:
                completion.finish_reason = "stop"
                completion.stop_reason = stop_string
                output.finished = True
            logprobs += completion.logprobs or ()
            prompt_logprobs = prompt_logprobs or output.prompt_logprobs
            if not (is_streamed or output.finished):
                continue

            completion.text = detokenizer.get_next_output_text(output.finished, delta=is_streamed)
            completion.token_ids = detokenizer.output_token_ids[yielded_count:]
            completion.logprobs = None if params.logprobs is None else logprobs
            logprobs = []
            yielded_count += len(completion.token_ids)
            output.prompt_token_ids = prompt_ids
            output.prompt_logprobs = prompt_logprobs
            output.num_cached_tokens = min(output.num_cached_tokens or 0, len(prompt_ids))
            yield output
            if output.finished:
                return


def _earlier_outputs(
    request: GenerateRequest, resumption: Resumption, detokenizer: IncrementalDetokenizer
) -> Iterator[RequestOutput]:
    """The client gets none of their events, so any log probabilities will do."""
    earlier_ids = iter(resumption.token_ids)
    for size in resumption.output_sizes:
        token_ids = list(islice(earlier_ids, size))
        detokenizer.update(token_ids, stop_terminated=False)
        text = detokenizer.get_next_output_text(finished=False, delta=True)
        logprobs = None if request.params.logprobs is None else [{token: Logprob(0.0, 1)} for token in token_ids]
        completion = CompletionOutput(0, text, token_ids, None, logprobs)
        prompt_ids = request.prompt["prompt_token_ids"]
        yield RequestOutput(request.request_id, None, prompt_ids, None, [completion], False, num_cached_tokens=0)


def _new_detokenizer(engine: AsyncLLM, request: GenerateRequest) -> IncrementalDetokenizer:
    engine_core_request = SimpleNamespace(  # Just the fields that the detokenizer reads.
        request_id=request.request_id,
        sampling_params=request.params,
        prompt_token_ids=request.prompt["prompt_token_ids"],
        prompt_embeds=None,
    )
    return IncrementalDetokenizer.from_new_request(engine.tokenizer, engine_core_request)
