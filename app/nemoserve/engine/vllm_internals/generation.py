"""`AsyncLLM.generate`, made to report its tokens and to take up another replica's stream.

Working below vLLM's HTTP handlers leaves them as they are: they see the original prompt and every token of the
answer, so usage and finish reasons come out right. vLLM's own detokenizer is replayed over the tokens already sent,
which restores text held back for a stop string or in the middle of a character.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemoserve.engine.exchange import Generation, current_generation

Outputs = AsyncGenerator[Any, None]


class ResumableLLM(AsyncLLM):
    steps = 0

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        generation = current_generation.get() or Generation()
        generation.not_resumable = generation.not_resumable or _why_not_resumable(prompt, sampling_params, generation)
        generation.started = True
        if generation.bos_id is not None:
            prompt = prompt | {"prompt_token_ids": [generation.bos_id, *prompt["prompt_token_ids"]]}
        if generation.resume_from:
            outputs = self._resume(prompt, sampling_params, request_id, generation.resume_from, options)
        else:
            outputs = super().generate(prompt, sampling_params, request_id, **options)
        return self._report(outputs, generation, streamed=sampling_params.output_kind == RequestOutputKind.DELTA)

    async def _report(self, outputs: Outputs, generation: Generation, streamed: bool) -> Outputs:
        already_sent = len(generation.resume_from or ())
        async with aclosing(outputs):
            async for output in outputs:
                self.steps += 1
                for completion in output.outputs:
                    # No client is left to read an abort of ours, so this one is the engine shutting down.
                    generation.lost |= completion.finish_reason == "abort"
                    if streamed:
                        generation.token_ids += completion.token_ids[already_sent:]
                        generation.has_text |= bool(completion.text)
                        already_sent = 0
                generation.finished = output.finished
                yield output

    async def _resume(
        self, prompt: Any, params: Any, request_id: str, sent: list[int], options: dict[str, Any]
    ) -> Outputs:
        prompt_ids = prompt["prompt_token_ids"]
        request = SimpleNamespace(
            request_id=request_id, sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        detokenizer = IncrementalDetokenizer.from_new_request(self.tokenizer, request)
        detokenizer.update(sent, stop_terminated=False)
        detokenizer.get_next_output_text(finished=False, delta=True)

        rest = params.clone()
        rest.max_tokens = params.max_tokens - len(sent)
        rest.min_tokens = max(0, params.min_tokens - len(sent))
        rest.stop, rest.detokenize = [], False
        longer = {key: value for key, value in prompt.items() if key != "prompt"} | {
            "prompt_token_ids": prompt_ids + sent
        }
        counted = 0
        async with aclosing(super().generate(longer, rest, request_id, **options)) as outputs:
            async for output in outputs:
                (completion,) = output.outputs
                if stop := detokenizer.update(list(completion.token_ids), completion.finish_reason == "stop"):
                    completion.finish_reason, completion.stop_reason, output.finished = "stop", stop, True
                completion.text = detokenizer.get_next_output_text(output.finished, delta=True)
                completion.token_ids = detokenizer.output_token_ids[counted:]
                counted += len(completion.token_ids)
                output.prompt_token_ids = prompt_ids
                output.num_cached_tokens = min(output.num_cached_tokens or 0, len(prompt_ids))
                yield output
                if output.finished:
                    return


def _why_not_resumable(prompt: Any, params: Any, generation: Generation) -> str | None:
    """What the body alone does not show."""
    if generation.started:
        return "it has several prompts"
    if not (isinstance(prompt, dict) and prompt.get("type") == "token"):
        return "its prompt is not plain text"
    if params.presence_penalty or params.frequency_penalty:
        return "the model's defaults have a presence or frequency penalty"
    return None
