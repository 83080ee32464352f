"""A replica's part in following a run: it swaps its weights in place when the Converter says that it is its turn."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from typing import NoReturn, Protocol

from nemoserve.engine.requests.gate import VersionGate
from nemoserve.errors import EngineStartError, NemoserveError, SourceUnavailableError
from nemoserve.following.rollout import ANY_NEW_REPLICA, ReplicaReport
from nemoserve_ray.model import version_notes
from nemoserve_ray.model.version_notes import Bulletin, Location, SwapFailure

_POLL_INTERVAL_S = 0.5
_RETRY_AFTER_S = 10
_REPORT_INTERVAL_S = 5  # The Converter drops the report of a replica that Serve leaves out, if only for a moment.
_NEW_CONVERTER_STARTS_WITHIN_S = 30
_NOT_FINITE = "Its answer to a probe was not finite. Training may have diverged, or `dtype` may be too narrow for it."

logger = logging.getLogger("ray.serve")


class SwappableEngine(Protocol):
    """What the swapper needs of the replica."""

    model_files: AsyncExitStack  # It keeps the files of the weights that are loaded on every node.

    async def fetch_model(self, location: Location) -> AsyncExitStack: ...

    async def swap_weights(self, location: Location) -> None: ...

    async def answers_finitely(self) -> bool: ...

    def give_up(self, fault: str) -> NoReturn: ...


async def first_bulletin(model: str, lineage: str, build: str) -> Bulletin:
    """Wait for the Converter, which starts beside the first replicas. An earlier one's word may be out of date."""
    started_at = time.monotonic()
    while True:
        bulletin = await asyncio.to_thread(version_notes.read_bulletin, model)
        has_waited = time.monotonic() - started_at > _NEW_CONVERTER_STARTS_WITHIN_S
        if bulletin and bulletin.lineage == lineage and (bulletin.build == build or has_waited):
            return bulletin
        await asyncio.sleep(_POLL_INTERVAL_S)


class WeightSwapper:
    def __init__(
        self, engine: SwappableEngine, gate: VersionGate, model: str, started_on: Bulletin, timeout_s: float
    ) -> None:
        self._engine = engine
        self._gate = gate
        self._model = model
        self._lineage = started_on.lineage
        self._location = started_on.locations[gate.version]
        self._timeout_s = timeout_s
        self._is_loading = False
        self._reported_at = 0.0

    async def catch_up(self) -> None:
        """Call this before the first request. A start takes long enough for the version to have changed."""
        if bulletin := await self._read_bulletin():
            order = bulletin.order
            wanted = order.version if order and order.replica == ANY_NEW_REPLICA else bulletin.record.start_version.id
            if wanted != self._gate.version:
                await self._swap(wanted, bulletin.locations[wanted])
        if not await self._engine.answers_finitely():
            raise EngineStartError(f"The version {self._gate.version} cannot be served. {_NOT_FINITE}")
        await self._report()

    async def follow_orders(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S:
                await self._report()
            if order := await self._own_order():
                await self._carry_out(order)

    async def _carry_out(self, order: tuple[str, Location]) -> None:
        """The order may be withdrawn until the weights begin to load."""
        swapping = asyncio.create_task(self._swap_or_pause(*order))
        try:
            while not (await asyncio.wait([swapping], timeout=_POLL_INTERVAL_S))[0]:
                if await self._own_order() != order and not self._is_loading:
                    return
            swapping.result()
        finally:
            if not self._is_loading:
                swapping.cancel()
            await asyncio.wait([swapping])

    async def _swap_or_pause(self, version: str, location: Location) -> None:
        await self._swap(version, location)
        if self._gate.version != version:
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _own_order(self) -> tuple[str, Location] | None:
        bulletin = await self._read_bulletin()
        order = bulletin.order if bulletin else None
        if not bulletin or not order or order.replica != self._gate.replica or order.version == self._gate.version:
            return None
        return order.version, bulletin.locations[order.version]

    async def _read_bulletin(self) -> Bulletin | None:
        bulletin = await asyncio.to_thread(version_notes.read_bulletin, self._model)
        return bulletin if bulletin and bulletin.lineage == self._lineage else None

    async def _swap(self, version: str, location: Location) -> None:
        try:
            files = await self._engine.fetch_model(location)  # The replica goes on answering meanwhile.
        except SourceUnavailableError as error:
            logger.warning("The version %s could not be fetched: %s", version, error)
            return
        except NemoserveError as error:
            await self._report_failure(version, f"A replica could not get it. {error}", may_be_tried_again=True)
            return
        try:
            async with self._gate.closed(self._timeout_s):
                self._is_loading = True
                await self._report(loading=version)
                started_at = time.monotonic()
                if await self._load_and_probe(version, location):
                    self._gate.version = version
                    self._location = location
                    files, self._engine.model_files = self._engine.model_files, files
                    logger.info("Swapped to the version %s in %.2f s.", version, time.monotonic() - started_at)
            await self._report()
        finally:
            self._is_loading = False
            await files.aclose()

    async def _load_and_probe(self, version: str, location: Location) -> bool:
        """If the probe fails, the earlier weights are put back. After any error the engine may hold some of each."""
        try:
            await self._engine.swap_weights(location)
            if await self._engine.answers_finitely():
                return True
            await self._report_failure(version, _NOT_FINITE, may_be_tried_again=False)
            await self._engine.swap_weights(self._location)
            return False
        except Exception as error:
            try:
                await self._report_failure(version, f"A replica failed to load it: {error}", may_be_tried_again=True)
            finally:
                self._engine.give_up(f"its swap to the version {version} failed: {error}")

    async def _report(self, loading: str | None = None) -> None:
        report = ReplicaReport(self._gate.version, loading)
        await asyncio.to_thread(version_notes.write_report, self._lineage, self._gate.replica, report)
        self._reported_at = time.monotonic()

    async def _report_failure(self, version: str, error: str, *, may_be_tried_again: bool) -> None:
        failure = SwapFailure(version, error, may_be_tried_again)
        await asyncio.to_thread(version_notes.write_failure, self._lineage, failure)
