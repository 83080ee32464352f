"""The two engines' parts in a prompt that one computes and the other answers. See `protocol/prefill.py`."""

import asyncio
import logging
import time
from contextlib import aclosing, suppress

import orjson
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM

from nemoserve.background import run_to_its_end
from nemoserve.engine.requests.generation import PrefillOffer
from nemoserve.engine.vllm_internals.continuation import GenerateRequest, Outputs
from nemoserve.protocol.prefill import Prompt, Question

TRANSFER_PARAMS = "kv_transfer_params"
_LOOK_EVERY_S = 0.1
_TRANSFER_TIMEOUT_S = 10  # vLLM would wait for ever for a prefiller that has stopped without dying.

logger = logging.getLogger("ray.serve")


async def prefill(engine: AsyncLLM, prompt: Prompt, adapter: LoRARequest | None, request_id: str) -> bytes:
    """Compute a prompt's blocks, and say where they are. They stay until `release_blocks`."""
    extra_args = {TRANSFER_PARAMS: {"do_remote_decode": True}}
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=extra_args)
    tokens = {"type": "token", "prompt_token_ids": prompt.token_ids, "cache_salt": prompt.cache_salt}
    async with aclosing(engine.generate_once(tokens, params, request_id, lora_request=adapter)) as outputs:
        (*_, output) = [output async for output in outputs]
    engine.steps += 1
    return orjson.dumps(output.kv_transfer_params) if output.kv_transfer_params else b""


async def release_blocks(engine: AsyncLLM, request_id: str) -> None:
    await engine.engine_core.call_utility_async("nemoserve_release_blocks", request_id)


def is_worth_asking(request: GenerateRequest, offer: PrefillOffer) -> bool:
    """Several answers would each read the blocks, and the first would free them. Prompt scores need the computing."""
    prompt, params = request.prompt, request.params
    is_long = prompt["type"] == "token" and len(prompt["prompt_token_ids"]) >= offer.min_prompt_tokens
    return is_long and params.n == 1 and params.prompt_logprobs is None and not params.skip_reading_prefix_cache


async def generate_with_prefiller(engine: AsyncLLM, request: GenerateRequest, offer: PrefillOffer) -> Outputs:
    """The outputs are those that the engine would give alone, as it does whenever anything goes wrong."""
    token_ids, salt = request.prompt["prompt_token_ids"], request.prompt.get("cache_salt")
    lora = request.other_arguments.get("lora_request")
    lora_fields = (lora.lora_name, lora.lora_int_id, lora.lora_path) if isinstance(lora, LoRARequest) else None
    cached = await engine.engine_core.call_utility_async("nemoserve_cached_tokens", token_ids, salt, lora_fields)

    pull = None
    if len(token_ids) - cached >= offer.min_prompt_tokens:
        question = offer.ingress.ask(Prompt(token_ids, salt, offer.engine))
        try:
            if reply := await question.reply():
                transfer_params = orjson.loads(reply) | {"remote_prefill_cached_tokens": cached}  # For the usage.
                pull = _Pull(engine, request, transfer_params, question)
        finally:
            if pull is None:
                question.close(moved_tokens=0)

    if pull and await pull.ends_in_time():
        outputs = pull.outputs()
    else:
        outputs = engine.generate_once(request.prompt, request.params, request.request_id, **request.other_arguments)
    async with aclosing(outputs):
        async for output in outputs:
            yield output


class _Pull:
    """A request that the engine begins by reading a prefiller's blocks."""

    def __init__(
        self, engine: AsyncLLM, request: GenerateRequest, transfer_params: dict[str, object], question: Question
    ) -> None:
        self._engine = engine
        self._question = question
        self._remote_id = transfer_params["remote_request_id"]
        params = request.params.clone()
        params.extra_args = {**(params.extra_args or {}), TRANSFER_PARAMS: transfer_params}
        self._outputs: Outputs = engine.generate_once(
            request.prompt, params, request.request_id, **request.other_arguments
        )
        self._first: asyncio.Future[RequestOutput] = asyncio.ensure_future(anext(self._outputs))

    async def ends_in_time(self) -> bool:
        """Wait until the transfer has ended, well or not. If it hangs, the request is dropped."""
        try:
            moved_tokens = await self._moved_tokens()
        except BaseException:
            run_to_its_end(self._drop())
            raise
        if moved_tokens is None:
            logger.warning("A prefiller's blocks did not come within %s s.", _TRANSFER_TIMEOUT_S)
            await asyncio.shield(run_to_its_end(self._drop()))
            return False
        self._question.close(moved_tokens)
        return True

    async def outputs(self) -> Outputs:
        async with aclosing(self._outputs):
            yield await self._first
            async for output in self._outputs:
                yield output

    async def _moved_tokens(self) -> int | None:
        pulling_since = None
        while True:
            has_output, _ = await asyncio.wait([self._first], timeout=_LOOK_EVERY_S)
            transfer = await self._look()
            is_pulling, moved_tokens = transfer or (False, 0)
            if has_output or (transfer and not is_pulling):
                return moved_tokens
            if is_pulling:
                pulling_since = pulling_since or time.monotonic()
                if time.monotonic() - pulling_since > _TRANSFER_TIMEOUT_S:
                    return None

    async def _look(self) -> tuple[bool, int] | None:
        transfer: tuple[bool, int] | None
        transfer = await self._engine.engine_core.call_utility_async("nemoserve_transfer", self._remote_id)
        return transfer

    async def _drop(self) -> None:
        """The prefiller may reuse the blocks only once the core has heard of the abort. It answers in order."""
        self._first.cancel()
        await asyncio.gather(self._first, return_exceptions=True)
        with suppress(Exception):  # The engine may have died.
            await self._outputs.aclose()
            await self._look()
        self._question.close(moved_tokens=0)
