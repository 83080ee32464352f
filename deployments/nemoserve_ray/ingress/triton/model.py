"""A model as Triton's clients see it, over HTTP and gRPC alike."""

import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import orjson

from nemoserve.config import Limits, TritonSettings
from nemoserve.errors import ArgumentError, EngineError
from nemoserve.protocol.calls import Call, Frame
from nemoserve.protocol.completions import progress
from nemoserve.protocol.triton.replies import output_tensors
from nemoserve.protocol.triton.rows import read_rows
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor
from nemoserve_ray.ingress.limits import require_few_prompts
from nemoserve_ray.ingress.models.served_model import ServedModel, named_model
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.routing.relay import Relay


class TritonModel:
    def __init__(
        self, models: Mapping[str, ServedModel], name: str, version: str, limits: Limits, request_id: str | None
    ) -> None:
        self.name = name
        self.limits = limits
        self._request_id = request_id or uuid.uuid4().hex
        self._model, self._adapter = named_model(models, name)
        card = self._model.seen.card
        self.settings = TritonSettings(**card.triton if card else {})
        if version and version != str(self.settings.version):
            message = f"The model {self._model.name!r} has only the version {self.settings.version}."
            raise ApiError(404, "model_not_found", message)

    @property
    def ready(self) -> bool:
        """Also at zero replicas, or NeMo's clients would never send the request that wakes it."""
        view = self._model.adapters.views.get(self._adapter or "")
        return self._model.can_answer and (self._adapter is None or (view is not None and view.usable))

    async def infer(
        self, request: InferRequest, *, streamed: bool
    ) -> AsyncGenerator[tuple[list[TritonTensor], bool], None]:
        """The outputs so far, and whether they are the last."""
        model = self._model

        def ask(path: str, body: dict[str, Any], adapter: str | None) -> AsyncGenerator[Frame, None]:
            call = Call(path, orjson.dumps(body | {"model": model.name}), self._request_id)
            return Relay(model, call, body, "triton").frames(adapter or self._adapter)

        with model.admit():
            await model.until_adapter_is_decided(None)
        assert model.seen.card is not None
        rows = read_rows(request, model.seen.card.lora_uids, model.adapters.views)
        require_few_prompts(len(rows), self.limits)
        if self._adapter is not None and any(row.adapter not in (None, self._adapter) for row in rows):
            raise ArgumentError(f"{self.name} is an adapter already. Send lora_uids to {model.name}.")
        async with aclosing(progress(ask, rows, streamed=streamed)) as stream:
            async for answers in stream:
                yield output_tensors(request, rows, answers), all(answer.finished for answer in answers)

    async def infer_whole(self, request: InferRequest) -> list[TritonTensor]:
        async with aclosing(self.infer(request, streamed=False)) as replies:
            return (await anext(replies))[0]


FAILURES = (ApiError, ArgumentError, EngineError)


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, ApiError) else 400 if isinstance(error, ArgumentError) else 500
