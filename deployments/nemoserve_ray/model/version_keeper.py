"""The Converter's part in following a run: it converts new checkpoints, keeps the record, and leads the rollout."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial

from cachetools import TTLCache

from nemoserve.background import keep_running
from nemoserve.config import ModelArgs
from nemoserve.conversion.caches import open_cache
from nemoserve.conversion.version_records import Version, VersionRecord
from nemoserve.engine.model_folder import lease_from_cache
from nemoserve.errors import NemoserveError, RefusedError
from nemoserve.following import history
from nemoserve.following.identity import lineage_of, record_key
from nemoserve.following.rollout import ReplicaReport, Rollout
from nemoserve.following.run import FollowedRun, awaits_first_save
from nemoserve_ray import ray_internals
from nemoserve_ray.model import version_notes
from nemoserve_ray.model.deployment_info import PREFILLER, REPLICA
from nemoserve_ray.model.shard_tasks import run_on_ray
from nemoserve_ray.model.version_notes import Bulletin, Location

_STEP_INTERVAL_S = 0.2  # During a rollout.
_IDLE_INTERVAL_S = 2
_NEEDED_FOR_S = 3  # An ingress that still needs a version asks again within this time.
_COMMAND_WAITS_S = 60

logger = logging.getLogger("ray.serve")


class VersionKeeper:
    """Making one takes the model's versions over from any earlier Converter, and blocks while it reads the cache."""

    def __init__(
        self, name: str, args: ModelArgs, built_on: VersionRecord, build: str, count: Callable[[str], None]
    ) -> None:
        """`built_on` is the record that the application was built with. `count` takes a conversion's outcome."""
        assert args.follow is not None
        self._name = name
        self._args = args
        self._settings = args.follow
        self._build = build
        self._count = count
        self._id = uuid.uuid4().hex
        self._key = record_key(name, args)
        self._lineage = lineage_of(name, args, built_on.layout)
        self._cache = open_cache(args.cache_dir)
        self._run = FollowedRun(args, runner=run_on_ray)
        self._rollout = Rollout()
        self._reports: dict[str, ReplicaReport] = {}
        self._needed: TTLCache[str, None] = TTLCache(maxsize=1000, ttl=_NEEDED_FOR_S)
        self._leases: dict[str, ExitStack] = {}  # By version, as the locations are.
        self._locations: dict[str, Location] = {}
        self._fault: str | None = None
        self._published: Bulletin | None = None
        self._changing = asyncio.Lock()
        self._has_work = asyncio.Event()

        version_notes.write_keeper(name, self._id)
        self._record = self._record_to_go_on_from(built_on)
        self._save(self._record)
        self._publish()

    @property
    def start_location(self) -> Location:
        return self._locations[self._record.start_version.id]

    @property
    def record(self) -> VersionRecord:
        return self._record

    def start(self) -> None:
        self._tasks = [
            keep_running(self._keep_looking, f"follows the run of {self._name!r}", logger),
            keep_running(self._keep_rolling_out, f"rolls out the versions of {self._name!r}", logger),
        ]

    async def command(self, edit: Callable[[VersionRecord], None]) -> VersionRecord:
        """Make a change that a user asks for, and wait a while for the replicas to follow."""
        if not await self._change(edit):
            raise RefusedError("The model is being updated. Try again in a moment.", 503, "model_unavailable")
        self._has_work.set()
        deadline = time.monotonic() + _COMMAND_WAITS_S
        while self._reports and not self._is_settled and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_STEP_INTERVAL_S)
        return self._record

    def offer(self, version: str) -> bool:
        """See that some replica has this version for the next few seconds. Returns False if the version is gone."""
        if version not in self._locations:
            return False
        self._needed[version] = None
        self._has_work.set()
        return True

    @property
    def _is_settled(self) -> bool:
        settled = ReplicaReport(self._record.serving)
        return self._record.target is None and all(report == settled for report in self._reports.values())

    def _record_to_go_on_from(self, built_on: VersionRecord) -> VersionRecord:
        is_first_start = self._cache.version_records.read(self._key) is None
        if is_first_start and self._cache.model_named(built_on.start_version.model or ""):
            return built_on
        record = self._run.starting_point(self._name).record
        return record if record.layout == built_on.layout else built_on

    async def _keep_looking(self) -> None:
        while True:
            started_at = time.monotonic()
            try:
                version = await asyncio.to_thread(self._run.next_version, deepcopy(self._record))
                if version:
                    await self._add(version)
                await self._remove_dropped_models()
                self._fault = None
            except NemoserveError as error:
                version = None
                self._fault = None if awaits_first_save(error) else str(error)
            if version is None:
                await asyncio.sleep(started_at + self._settings.every_s - time.monotonic())

    async def _add(self, version: Version) -> None:
        self._count("refused" if version.error else "converted")
        if version.error:
            logger.warning("%s: %s was refused. %s", self._name, version.checkpoint, version.error)
        if version.model:
            async with self._changing:  # The lease also ends the reservation of a model that is refused.
                await asyncio.to_thread(self._hold, version)
        await self._change(lambda record: history.add(record, version))
        self._has_work.set()

    async def _keep_rolling_out(self) -> None:
        while True:
            self._has_work.clear()
            replicas = await ray_internals.running_replica_ids(self._name, REPLICA, PREFILLER)
            self._reports = await asyncio.to_thread(self._read_reports, replicas)
            if failure := await asyncio.to_thread(version_notes.read_failure, self._lineage):
                await self._change(partial(history.refuse, **failure._asdict()))
                await asyncio.to_thread(version_notes.write_failure, self._lineage, None)
            await self._change(lambda record: self._rollout.advance(record, self._reports, list(self._needed)))
            is_idle = not self._needed and (self._is_settled or not self._reports)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), _IDLE_INTERVAL_S if is_idle else _STEP_INTERVAL_S)

    def _read_reports(self, replicas: list[str]) -> dict[str, ReplicaReport]:
        for departed in self._reports.keys() - set(replicas):
            version_notes.write_report(self._lineage, departed, None)
        reports = {replica: version_notes.read_report(self._lineage, replica) for replica in replicas}
        return {replica: report for replica, report in reports.items() if report}

    async def _change(self, edit: Callable[[VersionRecord], None]) -> bool:
        """Edit the record, which counts only once it is in the cache. Returns False if a later Converter has it."""
        async with self._changing:
            if not await asyncio.to_thread(version_notes.is_keeper, self._name, self._id):
                self._hand_over()
                return False
            record = deepcopy(self._record)
            edit(record)
            in_use = {version for report in self._reports.values() for version in report if version}
            history.drop_old_versions(record, self._settings.keep, in_use | set(self._needed))
            if record != self._record or self._leases.keys() != self._kept_versions(record):
                await asyncio.to_thread(self._save, record)
                self._record = record
            await asyncio.to_thread(self._publish)
        return True

    def _hand_over(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _save(self, record: VersionRecord) -> None:
        for version in record.versions:
            if version.model and not self._hold(version) and version.id not in (record.serving, record.target):
                version.model = None  # The cache was pruned while the service was down.
        self._cache.version_records.write(self._key, record)
        for dropped in self._leases.keys() - self._kept_versions(record):
            self._leases.pop(dropped).close()
            del self._locations[dropped]

    @staticmethod
    def _kept_versions(record: VersionRecord) -> set[str]:
        return {version.id for version in record.versions if version.model}

    def _hold(self, version: Version) -> bool:
        """Keep a version's model from being pruned. Returns False if it is gone."""
        if version.id not in self._leases:
            model = self._cache.model_named(version.model or "")
            if model is None:
                return False
            self._leases[version.id] = lease_from_cache(self._args, model.folder, url=model.url)
            self._locations[version.id] = Location(model.folder, model.url)
        return True

    async def _remove_dropped_models(self) -> None:
        """One that a replica still holds is tried again. One that another model lists is left to that model."""
        if not self._record.to_remove:
            return
        listed = await asyncio.to_thread(self._cache.version_records.models_listed)
        for name in self._record.to_remove:
            if name in listed or await asyncio.to_thread(self._cache.remove_if_unused, name):
                await self._change(partial(history.note_removed, model=name))

    def _publish(self) -> None:
        order = self._rollout.order
        bulletin = Bulletin(self._lineage, self._build, self._record, dict(self._locations), order, self._fault)
        if bulletin != self._published:
            version_notes.write_bulletin(self._name, bulletin)
            self._published = bulletin
