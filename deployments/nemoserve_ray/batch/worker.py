"""The Ray Data actor that answers chunks of lines. It is a replica without Serve."""

import asyncio
import pickle
import time
import uuid
from typing import Any, NamedTuple

import ray

from nemoserve.batch.lines import Line
from nemoserve.batch.models import BatchModel
from nemoserve.batch.poison_lines import PoisonLineFinder
from nemoserve.config import Device
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import EngineStartError, RefusedError
from nemoserve.local.loop_thread import LoopThread
from nemoserve.protocol.calls import AdapterRef, Call, whole_answer
from nemoserve_ray import ray_internals
from nemoserve_ray.model.supervised_engine import HostedEngine, StartBackend

COLUMN = "chunk"  # A block is one row, and that is one pickled chunk of lines or of their records.


class Answered(NamedTuple):
    records: list[bytes]
    running_s: float  # How long the engine had been up.


class BatchWorker:
    def __init__(self, model: BatchModel, device: Device, spec: EngineSpec, start_backend: StartBackend) -> None:
        self._model = model
        self._loop = LoopThread()
        self._engine = HostedEngine(model.args, device, f"batch_{uuid.uuid4().hex[:8]}", print)
        notes = f"batch/{ray.get_runtime_context().get_actor_id()}"  # An actor keeps its id when it is restarted.
        self._suspects = PoisonLineFinder(
            lambda lines: self._loop.run(self._answer_all(lines)),
            lambda key: ray_internals.read_note(f"{notes}/{key}"),
            lambda key, note: ray_internals.write_note(f"{notes}/{key}", note),
        )
        self._start_error: EngineStartError | None = None
        adapters = [each for each in model.adapters.values() if isinstance(each, AdapterRef)]
        try:
            self._loop.run(self._engine.start(spec, model.name, start_backend, adapters))
        except EngineStartError as error:
            self._start_error = error  # Sent as a result, because Ray would wrap it in a traceback.
        self._started_at = time.monotonic()

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        """Several threads call at once, which keeps the engine's batch full."""
        (chunk,) = block[COLUMN]
        result = self._start_error or Answered(
            self._suspects.records_of(pickle.loads(chunk)), time.monotonic() - self._started_at
        )
        return {COLUMN: [pickle.dumps(result)]}

    async def _answer_all(self, lines: list[Line]) -> list[bytes]:
        return await asyncio.gather(*map(self._answer, lines))

    async def _answer(self, line: Line) -> bytes:
        adapter = None if line.adapter is None else self._model.adapters[line.adapter]
        if isinstance(adapter, str):
            return line.refused("invalid_adapter", adapter)
        try:
            return line.answered(
                *await whole_answer(self._engine.answer(Call(line.url, line.body, line.id, adapter=adapter)))
            )
        except RefusedError as error:
            return line.refused(error.code, error.message)
