"""vLLM's `AsyncLLM`, made to report its tokens, to take up another replica's stream, and to honour NeMo's options.

Working below vLLM's HTTP handlers leaves them as they are: they see the original prompt and every token of the
answer, so usage and finish reasons come out right.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property
from typing import cast

from torch import Tensor
from vllm import PoolingParams, PoolingRequestOutput, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestOutputCollector

from nemoserve.engine.requests.generation import Generation, current_generation
from nemoserve.engine.requests.tenants import Turns, cache_salt_for
from nemoserve.engine.vllm_internals.continuation import GenerateRequest, Outputs, as_one_answer, generate_after
from nemoserve.engine.vllm_internals.merging import merge_when_busy
from nemoserve.engine.vllm_internals.no_repeat import generate_without_repeats
from nemoserve.engine.vllm_internals.pending_tokens import count_pending_too
from nemoserve.engine.vllm_internals.sampler_limits import require_within_sampler_limits
from nemoserve.engine.vllm_internals.split import generate_with_prefiller, is_worth_asking
from nemoserve.engine.vllm_internals.virtual_tokens import with_virtual_tokens, within_context, without_virtual_tokens
from nemoserve.protocol.calls import Resumption
from nemoserve.protocol.sampling import ADD_BOS, NO_REPEAT_NGRAM_SIZE

_GRAMMAR_DEAD_END = (
    "The structured output could not go on: its grammar or schema allows none of the model's tokens here, or does not "
    "compile. Check that every rule of it can end."
)


class ResumableLLM(AsyncLLM):
    """The engine behind vLLM's HTTP handlers. It shares a `Generation` with the `AsgiCall` of each request."""

    steps = 0  # How many outputs it has made. The watchdog takes this as a sign of life.

    @cached_property
    def virtual_tables(self) -> dict[str, Tensor]:
        """The embeddings of each p-tuning adapter that is loaded, by the name of its `lora_request`."""
        return {}

    @cached_property
    def _turns(self) -> Turns:
        return Turns()

    def generate(
        self, prompt: EngineInput, sampling_params: SamplingParams, request_id: str, **kwargs: object
    ) -> Outputs:
        # This method is no generator itself, so that its checks run while a stream can still get a 400.
        require_within_sampler_limits(sampling_params, self.input_processor)
        generation = current_generation.get() or Generation()
        if not generation.not_resumable:
            generation.not_resumable = _why_not_resumable(prompt, sampling_params, is_first=not generation.started)
        prompt = self._for_tenant(generation, prompt, kwargs)
        if generation.chat_format and generation.chat_format.keeps_special_tokens:
            sampling_params.skip_special_tokens = False

        extra_args = sampling_params.extra_args or {}
        bos_id = self._bos_id() if extra_args.get(ADD_BOS) else generation.bos_id
        if bos_id is not None:
            prompt = prompt | {"prompt_token_ids": [bos_id, *prompt["prompt_token_ids"]]}
        if (table := self._virtual_table(kwargs)) is not None:
            sampling_params = within_context(prompt, sampling_params, len(table), self.model_config.max_model_len)

        if not (generation.is_beam_search and generation.started):
            generation.prompt_tokens += _length_of(prompt)
        generation.started = True

        request = GenerateRequest(prompt, sampling_params, request_id, kwargs)
        offer = None if table is not None or generation.is_beam_search else generation.prefill_offer
        if generation.resumption and generation.resumption.token_ids:
            outputs = self._resume(request, generation.resumption)
        elif ngram_size := extra_args.get(NO_REPEAT_NGRAM_SIZE):
            outputs = self._without_repeats(request, ngram_size)
        elif offer and is_worth_asking(request, offer):
            outputs = generate_with_prefiller(self, request, offer)
        else:
            outputs = self.generate_once(prompt, sampling_params, request_id, **kwargs)
        return self._record_outputs(outputs, generation, sampling_params, kwargs.get("priority"))

    async def encode(
        self, prompt: EngineInput, pooling_params: PoolingParams, request_id: str, **kwargs: object
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        generation = current_generation.get() or Generation()
        generation.prompt_tokens += _length_of(prompt)
        prompt = self._for_tenant(generation, prompt, kwargs)
        async with aclosing(super().encode(prompt, pooling_params, request_id, **kwargs)) as outputs:
            async for output in outputs:
                self._note_served(generation, kwargs.get("priority"))
                yield output

    def _for_tenant(self, generation: Generation, prompt: EngineInput, arguments: dict[str, object]) -> EngineInput:
        """Done here, this covers every route, whatever fields its body has. It sets the priority in `arguments`."""
        tenant = generation.tenant
        if tenant is None:
            return prompt
        if self.vllm_config.scheduler_config.policy == "priority":
            arguments["priority"] = self._turns.engine_priority(tenant, cast(int, arguments.get("priority") or 0))
        salt = cache_salt_for(tenant, prompt.get("cache_salt"))
        return prompt | {"cache_salt": salt} if salt else prompt

    def _note_served(self, generation: Generation, priority: object) -> None:
        if generation.tenant and isinstance(priority, int):
            self._turns.note_served(priority)

    def generate_once(self, prompt: EngineInput, params: SamplingParams, request_id: str, **kwargs: object) -> Outputs:
        """Makes one request of vLLM's own. An answer that is resumed, or has no repeats, is put together from such."""
        table = self._virtual_table(kwargs)
        if table is None:
            outputs: Outputs = super().generate(prompt, params, request_id, **kwargs)
            return outputs
        kwargs["lora_request"] = None
        outputs = super().generate(with_virtual_tokens(prompt, table), params, request_id, **kwargs)
        return without_virtual_tokens(outputs, len(table))

    def _virtual_table(self, arguments: dict[str, object]) -> Tensor | None:
        adapter = arguments.get("lora_request")
        return self.virtual_tables.get(adapter.lora_name) if isinstance(adapter, LoRARequest) else None

    async def add_request(self, *args: object, **kwargs: object) -> RequestOutputCollector:
        collector = await super().add_request(*args, **kwargs)
        generation = current_generation.get()
        if generation is None:
            return collector
        is_streamed = collector.aggregate
        if not is_streamed:
            count_pending_too(generation, self.output_processor, collector.request_id)
        elif generation.is_plain_text and not generation.not_resumable and not generation.resumption:
            merge_when_busy(self.output_processor, collector.request_id, generation)
        return collector

    def _bos_id(self) -> int:
        if self.tokenizer.bos_token_id is None:
            raise VLLMValidationError("The model's tokenizer has no BOS token to add. Leave add_BOS out.")
        return int(self.tokenizer.bos_token_id)

    def _resume(self, request: GenerateRequest, resumption: Resumption) -> Outputs:
        return as_one_answer(self, request, generate_after(self, request, resumption.token_ids), resumption)

    def _without_repeats(self, request: GenerateRequest, ngram_size: object) -> Outputs:
        # Each token resumes the answer, so the request must be one that can be resumed.
        is_supported = (
            request.params.n <= 1
            and request.prompt["type"] == "token"
            and not _why_not_resumable(request.prompt, request.params)
        )
        if type(ngram_size) is not int or ngram_size < 0 or not is_supported:
            raise VLLMValidationError(f"{NO_REPEAT_NGRAM_SIZE} must be a count, for one answer to plain text.")
        return as_one_answer(self, request, generate_without_repeats(self, request, ngram_size))

    async def _record_outputs(
        self, outputs: Outputs, generation: Generation, params: SamplingParams, priority: object
    ) -> Outputs:
        """Passes the outputs on, and notes in `generation` the tokens that each holds."""
        is_streamed = params.output_kind == RequestOutputKind.DELTA
        is_first = True
        async with aclosing(outputs):
            async for output in outputs:
                self.steps += 1
                if is_first:
                    self._note_served(generation, priority)
                    is_first = False
                for completion in output.outputs:
                    # No client is left to read an abort of ours, so this one is the engine shutting down.
                    if completion.finish_reason == "abort":
                        generation.lost = True
                    if completion.finish_reason == "error" and params.structured_outputs:
                        raise VLLMValidationError(_GRAMMAR_DEAD_END, parameter="structured_outputs")
                    if completion.stop_reason and completion.stop_reason in generation.unreported_stops:
                        completion.stop_reason = None
                    if is_streamed:
                        generation.record_streamed(completion.token_ids)
                        generation.has_text |= bool(completion.text) and bool(generation.token_ids)
                    elif output.finished:
                        generation.output_tokens += len(completion.token_ids)
                generation.finished = output.finished
                yield output


def _length_of(prompt: EngineInput) -> int:
    token_ids = prompt.get("prompt_token_ids")
    return len(prompt.get("prompt_embeds", ()) if token_ids is None else token_ids)


def _why_not_resumable(prompt: EngineInput, params: SamplingParams, *, is_first: bool = True) -> str | None:
    """Finds the reasons that the request's body alone does not show. `is_first` is False from its second prompt on."""
    if not is_first:
        return "it has several prompts"
    if not (isinstance(prompt, dict) and prompt.get("type") in ("token", "multimodal")):
        return "its prompt is embeddings"
    if params.thinking_token_budget is not None:
        return "it has a budget for thinking"
    if params.presence_penalty or params.frequency_penalty:
        return "the model's defaults have a presence or frequency penalty"
    return None
