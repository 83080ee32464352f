"""The Ray Data actor that answers chunks of lines. It is a replica without Serve."""

import asyncio
import pickle
import time
import uuid
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple, cast

import ray

from nemoserve.batch.lines import ROW_URL, Line
from nemoserve.batch.models import BatchModel
from nemoserve.batch.poison_lines import ChunkNote, PoisonLineFinder
from nemoserve.batch.tables.requests import request_for_row
from nemoserve.config import Device
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import EngineStartError, RefusedError
from nemoserve.local.loop_thread import LoopThread
from nemoserve.protocol.calls import Call, whole_answer
from nemoserve_ray import ray_internals
from nemoserve_ray.model.engine_actor import EngineActor

COLUMN = "chunk"  # Each of Ray Data's blocks is one row: a pickled chunk of lines, or the records of one.


class AnsweredChunk(NamedTuple):
    records: list[bytes]
    running_s: float  # How long the engine had been up.


class BatchWorker(EngineActor):
    def __init__(self, model: BatchModel, device: Device, spec: EngineSpec, starter: EngineStarter) -> None:
        super().__init__(model.args, device, log_name=f"batch_{uuid.uuid4().hex[:8]}")
        self._model = model
        self._loop = LoopThread()
        self._actor_id = ray.get_runtime_context().get_actor_id()  # An actor keeps its id when it is restarted.
        self._poison_lines = PoisonLineFinder(self._answer_lines, self._read_note, self._write_note)
        self._start_failure: EngineStartError | None = None
        try:
            self._loop.run(self.start_engine(spec, model.name, starter, model.converted_adapters))
        except EngineStartError as error:
            self._start_failure = error  # It is sent as a result, because Ray would wrap it in a traceback.
        self._started_at = time.monotonic()

    def __call__(self, block: Mapping[str, Sequence[bytes]]) -> dict[str, list[bytes]]:
        """Several threads call at once, which keeps the engine's batch full."""
        if self._start_failure:
            return {COLUMN: [pickle.dumps(self._start_failure)]}
        (chunk,) = block[COLUMN]
        records = self._poison_lines.records_of(pickle.loads(chunk))
        return {COLUMN: [pickle.dumps(AnsweredChunk(records, time.monotonic() - self._started_at))]}

    def _answer_lines(self, lines: list[Line]) -> list[bytes]:
        async def answer_all() -> list[bytes]:
            return await asyncio.gather(*map(self._answer_line, lines))

        return self._loop.run(answer_all())

    async def _answer_line(self, line: Line) -> bytes:
        if line.url == ROW_URL:
            line = request_for_row(line, self._handler.routes)
        adapter = None if line.adapter is None else self._model.adapters[line.adapter]
        if isinstance(adapter, str):
            return line.refusal_record("invalid_adapter", adapter)
        try:
            status, body = await whole_answer(self.answer(Call(line.url, line.body, line.id, adapter=adapter)))
        except RefusedError as error:
            if error.status == HTTPStatus.SERVICE_UNAVAILABLE:  # No fault of the line, which a later try may answer.
                raise
            return line.refusal_record(error.code, error.message)
        return line.answer_record(status, body)

    def _read_note(self, key: int) -> ChunkNote:
        return cast(ChunkNote, ray_internals.read_note(f"batch/{self._actor_id}/{key}"))

    def _write_note(self, key: int, note: ChunkNote | None) -> None:
        ray_internals.write_note(f"batch/{self._actor_id}/{key}", note)
