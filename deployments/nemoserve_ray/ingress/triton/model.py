"""A model as Triton's clients see it, over HTTP and gRPC alike."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from nemoserve.config import Limits, TritonSettings
from nemoserve.errors import ArgumentError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Call, Frame
from nemoserve.protocol.completions import complete_rows
from nemoserve.protocol.sampling import Row
from nemoserve.protocol.triton.replies import output_tensors
from nemoserve.protocol.triton.rows import read_rows
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor
from nemoserve_ray.ingress.limits import require_few_prompts
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.responses import VERSION_HEADER, ApiError
from nemoserve_ray.ingress.routing.relay import Relay
from nemoserve_ray.ingress.teams.expectations import expected_tokens
from nemoserve_ray.ingress.teams.ticket import Ticket


class TritonModel:
    """The model or `model:adapter` that one Triton request names. Making one raises if there is no such model.

    Each row of the request's tensors becomes one OpenAI completion, with the same queue, routing and retries.
    """

    def __init__(self, names: ModelNames, name: str, version: str, limits: Limits, ticket: Ticket) -> None:
        self.limits = limits
        assert ticket.caller is not None
        self._ticket = ticket
        self._addressee = names.seen_by(ticket.caller).find(name)
        self._model, self._adapter_name = self._addressee.model, self._addressee.adapter
        self.name = self._addressee.name  # For an alias, the model that answers.
        info = self._model.info
        self.settings = TritonSettings(**info.triton) if info else TritonSettings()
        if version and version != str(self.settings.version):
            message = f"The model {self._model.name!r} has only the version {self.settings.version}."
            raise ApiError(404, "model_not_found", message)

    @property
    def version_header(self) -> dict[str, str]:
        """It is empty until a row has answered."""
        version = self._ticket.version
        return {VERSION_HEADER: version} if version else {}

    @property
    def ready(self) -> bool:
        """A model at zero replicas is ready too, or NeMo's clients would never send the request that wakes it."""
        if not self._model.can_answer:
            return False
        if self._adapter_name is None:
            return True
        view = self._model.adapters.views.get(self._adapter_name)
        return view is not None and view.usable and self._addressee.shows_adapter(self._adapter_name)

    async def infer(
        self, request: InferRequest, *, streamed: bool
    ) -> AsyncGenerator[tuple[list[TritonTensor], bool], None]:
        """Yield the output tensors so far, and whether they are the last. Unless `streamed`, that happens once."""
        rows = await self._read_rows(request)
        async with aclosing(complete_rows(self._relay_row, rows, streamed=streamed)) as stream:
            async for completions in stream:
                is_last = all(completion.finished for completion in completions)
                yield output_tensors(request, rows, completions), is_last

    async def infer_whole(self, request: InferRequest) -> list[TritonTensor]:
        """The output tensors once every row has finished."""
        async with aclosing(self.infer(request, streamed=False)) as replies:
            tensors, _ = await anext(replies)
            return tensors

    async def _read_rows(self, request: InferRequest) -> list[Row]:
        model = self._model
        # Rows name adapters, so they can be read only once those are known. That wait takes a place in the queue.
        with model.queue.admit(self._addressee.caller):
            await model.queue.until_adapter_is_decided(None)
        assert model.info is not None
        is_shown = self._addressee.shows_adapter
        lora_uids = [name if is_shown(name) else None for name in model.info.lora_uids]
        rows = read_rows(request, lora_uids, list(filter(is_shown, model.adapters.views)))
        require_few_prompts(len(rows), self.limits)
        if self._adapter_name is not None and any(row.adapter not in (None, self._adapter_name) for row in rows):
            raise ArgumentError(f"{self.name} is an adapter already. Send lora_uids to its base model.")
        context = model.info.max_model_len
        expected = (expected_tokens(row.sampling.request_fields(), len(row.prompt), context) for row in rows)
        self._ticket.admit(self._addressee, sum(expected) if self._ticket.quota else 0)
        return rows

    def _relay_row(self, path: str, body: JsonObject, adapter_name: str | None) -> AsyncGenerator[Frame, None]:
        call = Call(path, orjson.dumps(body | {"model": self._model.name}), self._ticket.request_id)
        addressee = self._addressee._replace(adapter=adapter_name or self._adapter_name)
        return Relay(self._ticket, addressee, call, body, "triton").frames()
