"""`AsyncLLM.generate`, made to report its tokens, to take up another replica's stream, and to honour NeMo's options.

Working below vLLM's HTTP handlers leaves them as they are: they see the original prompt and every token of the
answer, so usage and finish reasons come out right. vLLM's own detokenizer is replayed over the tokens already sent,
which restores text held back for a stop string or in the middle of a character.
"""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemoserve.engine.requests.asgi_call import Generation, current_generation
from nemoserve.engine.requests.banned_tokens import banned_tokens
from nemoserve.engine.vllm_internals.merging import merge_when_busy
from nemoserve.engine.vllm_internals.sampler_limits import MAX_BIASED_TOKENS, require_within_sampler_limits
from nemoserve.protocol.sampling import ADD_BOS, FIT_CONTEXT, NO_REPEAT_NGRAM_SIZE

Outputs = AsyncGenerator[Any, None]

_DEAD_END = (
    "The structured output could not go on: its grammar or schema allows none of the model's tokens here, or does not "
    "compile. Check that every rule of it can end."
)


class ResumableLLM(AsyncLLM):
    steps = 0

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        params, extras = sampling_params, sampling_params.extra_args or {}
        require_within_sampler_limits(params, self.input_processor)  # Now, while a stream can still get a 400.
        generation = current_generation.get() or Generation()
        generation.not_resumable = generation.not_resumable or _why_not_resumable(prompt, params, generation)
        generation.started = True
        if (bos_id := self._bos_id() if extras.get(ADD_BOS) else generation.bos_id) is not None:
            prompt = prompt | {"prompt_token_ids": [bos_id, *prompt["prompt_token_ids"]]}
        if generation.resume_from:
            tokens = self._continue(prompt, params, request_id, generation.resume_from, options)
            outputs = self._as_one_answer(tokens, prompt, params, request_id, generation.resume_from)
        elif size := extras.get(NO_REPEAT_NGRAM_SIZE):
            if type(size) is not int or size < 0 or params.n > 1 or _why_not_resumable(prompt, params, Generation()):
                raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} must be a count, for one answer to plain text.")
            tokens = self._without_repeats(prompt, params, request_id, size, options)
            outputs = self._as_one_answer(tokens, prompt, params, request_id, [])
        else:
            outputs = super().generate(prompt, params, request_id, **options)
        return self._report(outputs, generation, params)

    async def add_request(self, *arguments: Any, **options: Any) -> Any:
        queue, generation = await super().add_request(*arguments, **options), current_generation.get()
        if queue.aggregate and generation and not (generation.not_resumable or generation.resume_from):
            merge_when_busy(self.output_processor, queue.request_id, generation)
        return queue

    def _bos_id(self) -> int:
        if self.tokenizer.bos_token_id is None:
            raise VLLMValidationError("The model's tokenizer has no BOS token to add. Leave add_BOS out.")
        return int(self.tokenizer.bos_token_id)

    async def _report(self, outputs: Outputs, generation: Generation, params: Any) -> Outputs:
        streamed = params.output_kind == RequestOutputKind.DELTA
        already_sent = len(generation.resume_from or ())
        async with aclosing(outputs):
            async for output in outputs:
                self.steps += 1
                for completion in output.outputs:
                    # No client is left to read an abort of ours, so this one is the engine shutting down.
                    generation.lost |= completion.finish_reason == "abort"
                    if completion.finish_reason == "error" and params.structured_outputs:
                        raise VLLMValidationError(_DEAD_END, parameter="structured_outputs")
                    if streamed:
                        generation.token_ids += completion.token_ids[already_sent:]
                        generation.has_text |= bool(completion.text)
                        already_sent = 0
                generation.finished = output.finished
                yield output

    def _continue(
        self, prompt: Any, params: Any, request_id: str, sent: list[int], options: Any, **changes: Any
    ) -> Any:
        """The tokens after `sent`, which go into the prompt."""
        rest = params.clone()
        rest.max_tokens = params.max_tokens - len(sent)
        rest.min_tokens = max(0, params.min_tokens - len(sent))
        rest.stop, rest.detokenize = [], params.logprobs is not None or params.prompt_logprobs is not None
        for name, value in changes.items():
            setattr(rest, name, value)
        longer = {key: value for key, value in prompt.items() if key != "prompt"}
        longer["prompt_token_ids"] = prompt["prompt_token_ids"] + sent
        return super().generate(longer, rest, request_id, **options)

    async def _without_repeats(self, prompt: Any, params: Any, request_id: str, size: int, options: Any) -> Outputs:
        """One token a request, with what may not follow banned.

        A logits processor would be quicker, but it is set for a whole engine, where it rules out speculative decoding.
        """
        if params.structured_outputs:
            raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} cannot be combined with structured output.")
        words = params.clone()
        words.update_from_tokenizer(self.tokenizer)
        prompt_ids, answer = prompt["prompt_token_ids"], list[int]()
        most = min(params.max_tokens, self.model_config.max_model_len - len(prompt_ids))
        while True:
            banned = banned_tokens(prompt_ids, answer, size, words.bad_words_token_ids or ())
            bias = (params.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
            if len(bias) > MAX_BIASED_TOKENS:
                message = f"{NO_REPEAT_NGRAM_SIZE} would ban over {MAX_BIASED_TOKENS} tokens. Raise it."
                raise VLLMValidationError(message)
            if len(bias) >= self.model_config.get_vocab_size():
                raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} leaves no token to choose. Raise it.")
            changes = {
                "max_tokens": 1,
                "min_tokens": int(len(answer) < params.min_tokens),
                "logit_bias": bias or None,
                "bad_words": [],
                "prompt_logprobs": None if answer else params.prompt_logprobs,
                "skip_reading_prefix_cache": not answer and params.skip_reading_prefix_cache,
                "seed": None if params.seed is None else hash((params.seed, len(answer))),
                "output_kind": RequestOutputKind.FINAL_ONLY,
            }
            async with aclosing(self._continue(prompt, params, request_id, answer, options, **changes)) as step:
                (output,) = [each async for each in step]
            (completion,) = output.outputs
            answer += completion.token_ids
            if completion.finish_reason == "length" and len(answer) < most:
                completion.finish_reason, output.finished = None, False
            yield output

    async def _as_one_answer(
        self, tokens: Outputs, prompt: Any, params: Any, request_id: str, sent: list[int]
    ) -> Outputs:
        prompt_ids = prompt["prompt_token_ids"]
        request = SimpleNamespace(
            request_id=request_id, sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        streamed = params.output_kind == RequestOutputKind.DELTA
        detokenizer = IncrementalDetokenizer.from_new_request(self.tokenizer, request)
        detokenizer.update(sent, stop_terminated=False)
        detokenizer.get_next_output_text(finished=False, delta=True)
        counted, scores, prompt_scores = 0, list[Any](), None
        async with aclosing(tokens):
            async for output in tokens:
                (completion,) = output.outputs
                if stop := detokenizer.update(list(completion.token_ids), completion.finish_reason == "stop"):
                    completion.finish_reason, completion.stop_reason, output.finished = "stop", stop, True
                scores += completion.logprobs or ()
                prompt_scores = prompt_scores or output.prompt_logprobs
                if not (streamed or output.finished):
                    continue
                completion.text = detokenizer.get_next_output_text(output.finished, delta=streamed)
                completion.token_ids = detokenizer.output_token_ids[counted:]
                completion.logprobs = None if params.logprobs is None else scores[counted:]
                counted += len(completion.token_ids)
                output.prompt_token_ids, output.prompt_logprobs = prompt_ids, prompt_scores
                output.num_cached_tokens = min(output.num_cached_tokens or 0, len(prompt_ids))
                yield output
                if output.finished:
                    return


def let_answers_end_with_the_context() -> None:
    """Where a request asks for it, skip the check that refuses a `max_tokens` too large. The handler then trims it."""
    strict = CompletionRequest.build_tok_params

    def build_tok_params(request: Any, model_config: Any) -> Any:
        fits = (request.vllm_xargs or {}).get(FIT_CONTEXT)
        return strict(request.model_copy(update={"max_tokens": 1}) if fits else request, model_config)

    CompletionRequest.build_tok_params = build_tok_params


def _why_not_resumable(prompt: Any, params: Any, generation: Generation) -> str | None:
    """What the body alone does not show."""
    if generation.started:
        return "it has several prompts"
    if not (isinstance(prompt, dict) and prompt.get("type") == "token"):
        return "its prompt is not plain text"
    if params.presence_penalty or params.frequency_penalty:
        return "the model's defaults have a presence or frequency penalty"
    return None
