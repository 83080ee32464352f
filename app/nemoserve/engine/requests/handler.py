"""Answer one request on a running engine: check it, add what the model needs, and give it to vLLM's own handler."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from http import HTTPStatus
from pathlib import Path

import orjson

from nemoserve.engine.fetching import Fetcher
from nemoserve.engine.interface import Engine
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.adapters import AdapterRequests, PreparedRequest
from nemoserve.engine.requests.asgi_call import AsgiCall
from nemoserve.engine.requests.bodies import (
    asks_for_plain_text,
    brings_template,
    path_of_invocation,
    refuse_fields_vllm_does_not_check,
    refuse_stored_state,
    why_not_resumable,
    with_stops,
    without_transfer_params,
)
from nemoserve.engine.requests.generation import Generation, PrefillOffer
from nemoserve.engine.requests.pooling import (
    POOLING_PATHS,
    PoolingInputs,
    needs_tokenizing,
    recorded_prefixes,
    with_chats_as_token_ids,
)
from nemoserve.engine.requests.prefilling import answer_prefill
from nemoserve.errors import RefusedError, ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import (
    BATCHED_CHAT_PATH,
    CHAT_PATH,
    INFERENCE_PATHS,
    INVOCATIONS_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    AdapterRef,
    Call,
    Frame,
    whole_answer,
)
from nemoserve.protocol.error_shapes import error_body
from nemoserve.protocol.prefill import PREFILL_PATH, current_ingress

# vLLM would also score pairs of texts with a reward model, by joining them in a way that it was not trained on.
_REWARD_PATHS = ("/classify", "/pooling", "/tokenize", "/detokenize")
_CHAT_PATHS = (CHAT_PATH, BATCHED_CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH)


class RequestHandler:
    """Every request reaches vLLM through here, be it from a replica, a batch or the Python API."""

    def __init__(self, engine: Engine, spec: EngineSpec, fetcher: Fetcher | None = None) -> None:
        """A `fetcher` is needed for adapters in a bucket, if the engine has workers on other nodes."""
        self._engine = engine
        self._engine_identity = spec.identity
        self._split = spec.split
        self._base_stops = _read_stop_strings(spec.folder)
        self._parses_reasoning = bool(spec.options.get("reasoning_parser"))
        self._trusts_templates = spec.trusts_templates
        prefixes = recorded_prefixes(spec.folder) | spec.input_prefixes
        formats_chats = engine.has_chat_template and spec.task != "rerank"  # A reranker's template is for pairs.
        self._pooling = PoolingInputs(prefixes, formats_chats, needs_chat_template=spec.task == "reward")
        self.routes = [path for path in engine.routes if spec.task != "reward" or path in _REWARD_PATHS]
        self._adapters = AdapterRequests(engine, spec, fetcher) if spec.has_adapters else None

    def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        """Yield the answer in frames. Closing the generator aborts the request."""
        if call.path == PREFILL_PATH:
            return answer_prefill(self._engine, self._block_identity, call, self.keep_adapter_loaded(call.adapter))
        return self._answer_client(call)

    async def _answer_client(self, call: Call) -> AsyncGenerator[Frame, None]:
        body_as_sent = orjson.loads(call.body or b"{}")
        client_body = without_transfer_params(body_as_sent)
        if call.path == INVOCATIONS_PATH:
            call = call._replace(path=path_of_invocation(client_body, self.routes))
        self._require_call_suits_engine(call)
        self._require_acceptable_body(call.path, client_body)
        body = self._pooling.prepare(client_body) if call.path in POOLING_PATHS else client_body
        async with self._prepare_for_adapter(call.adapter, body, call.path) as prepared:
            body, added_stops = self._body_with_stops(call.path, prepared)
            if needs_tokenizing(call.path, body):
                body = await with_chats_as_token_ids(body, self._tokenize)
            if body is not body_as_sent:
                call = call._replace(body=orjson.dumps(body))
            generation = Generation(
                call.resumption,
                call.tenant,
                prepared.bos_id,
                prepared.chat_format,
                unreported_stops=added_stops if call.path == MESSAGES_PATH else (),
                is_plain_text=not self._parses_reasoning and asks_for_plain_text(call.path, client_body),
                is_beam_search=bool(client_body.get("use_beam_search")),
                prefill_offer=self._prefill_offer(),
                not_resumable=self._engine.not_resumable or why_not_resumable(client_body),
            )
            async with aclosing(AsgiCall(call, self._engine_identity, generation).frames(self._engine.app)) as frames:
                async for frame in frames:
                    if self._engine.dead:  # vLLM would report that to the client, as an error of the request.
                        raise ReplicaLostError("its engine died")
                    if call.adapter:
                        frame = _with_adapters_name(frame, call.adapter, prepared.adapter_was_loaded)
                    if frame.head and frame.head.status != HTTPStatus.OK and call.path.startswith(MESSAGES_PATH):
                        frame = _as_anthropics_error(frame, frame.head.status)
                    yield frame

    @asynccontextmanager
    async def keep_adapter_loaded(self, adapter: AdapterRef | None) -> AsyncIterator[None]:
        """For a caller that uses the engine directly, and not through `answer`."""
        async with self._prepare_for_adapter(adapter, {}):
            yield

    async def swap_weights(self, spec: EngineSpec) -> None:
        """No request may be running. The workers drop their adapters, so each is loaded again when it is next used."""
        await self._engine.swap_weights(spec.folder)
        self._engine_identity = spec.identity
        if self._adapters:
            await self._adapters.unload_all()

    async def free_idle_adapters(self) -> None:
        if self._adapters:
            await self._adapters.free_idle()

    @property
    def _block_identity(self) -> str:
        """It is equal for engines that may use each other's blocks."""
        return f"{self._engine_identity} {self._split and self._split.build}"

    def _prefill_offer(self) -> PrefillOffer | None:
        ingress = current_ingress.get()
        if self._split is None or ingress is None:
            return None
        return PrefillOffer(ingress, self._split.min_prompt_tokens, self._block_identity)

    async def _tokenize(self, body: JsonObject) -> list[int]:
        call = AsgiCall(Call("/tokenize", orjson.dumps(body), "tokenize"), self._engine_identity, Generation())
        status, answer = await whole_answer(call.frames(self._engine.app))
        document = orjson.loads(answer)
        if "error" in document:
            raise RefusedError(document["error"]["message"], status, "invalid_input")
        token_ids: list[int] = document["tokens"]
        return token_ids

    def _require_call_suits_engine(self, call: Call) -> None:
        if call.resumption and call.resumption.engine_identity != self._engine_identity:
            raise ReplicaLostError("the replica that took over serves other weights")
        if call.path in INFERENCE_PATHS and call.path not in self.routes:
            message = f"The model does not answer {call.path}. Its routes are: {', '.join(self.routes)}."
            raise RefusedError(message, 400, "unsupported_task")

    def _require_acceptable_body(self, path: str, body: JsonObject) -> None:
        refuse_fields_vllm_does_not_check(body)
        if path == RESPONSES_PATH:
            refuse_stored_state(body)
        if brings_template(body) and not self._trusts_templates:
            message = "A request may bring a chat template only to a model with `engine.trust_request_chat_template`."
            raise RefusedError(message, 400, "untrusted_chat_template")

    def _prepare_for_adapter(
        self, adapter: AdapterRef | None, body: JsonObject, path: str = ""
    ) -> AbstractAsyncContextManager[PreparedRequest]:
        if adapter is None:
            return nullcontext(PreparedRequest(body))
        if self._adapters is None:
            raise ReplicaLostError("the replica still runs a config that has no adapters")
        return self._adapters.prepare(adapter, body, path)

    def _body_with_stops(self, path: str, prepared: PreparedRequest) -> tuple[JsonObject, list[str]]:
        """A model's stop strings end its turn in a chat, so a plain completion does not get them."""
        stops = self._base_stops if prepared.stops is None else prepared.stops
        if stops and path in _CHAT_PATHS:
            return with_stops(path, prepared.body, stops)
        return prepared.body, []


def _as_anthropics_error(frame: Frame, status: int) -> Frame:
    """vLLM words some errors of that route as OpenAI does, and gives the others types that Anthropic does not have."""
    error = orjson.loads(frame.body).get("error") or {"message": frame.body.decode()}
    return frame._replace(body=error_body(MESSAGES_PATH, status, error))


def _with_adapters_name(frame: Frame, adapter: AdapterRef, was_loaded: bool) -> Frame:
    """vLLM knows an adapter by its version, and the client expects the name that it asked for."""
    by_version = b'"model":' + orjson.dumps(adapter.version)
    by_name = b'"model":' + orjson.dumps(adapter.name)
    head = None if frame.head is None else frame.head._replace(adapter_hit=was_loaded)
    return frame._replace(head=head, body=frame.body.replace(by_version, by_name))


def _read_stop_strings(folder: Path) -> tuple[str, ...]:
    """vLLM does not read these from `generation_config.json`."""
    path = folder / "generation_config.json"
    if not path.exists():
        return ()
    stops = json.loads(path.read_bytes()).get("stop_strings") or ()
    return (stops,) if isinstance(stops, str) else tuple(stops)
