"""Turn the checkpoints of a followed run into versions in the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nemoserve.checkpoint.source import CheckpointSource, NoCheckpointError, NoFinishedSaveError, locate_newest_first
from nemoserve.checkpoint.steps import step_of
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import PreparedModel
from nemoserve.conversion.caches import open_cache
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.shard_jobs import ShardRunner
from nemoserve.conversion.version_records import Version, VersionRecord
from nemoserve.engine.model_folder import prepare_source, prepare_source_and_folder, require_well_formed_adapters
from nemoserve.errors import (
    CheckpointError,
    ConfigError,
    NemoserveError,
    OutputError,
    SourceUnavailableError,
    UnsupportedError,
)
from nemoserve.following.identity import (
    files_digest,
    layout_differences,
    layout_of,
    position_in_run,
    record_key,
    refused_version,
    version_of,
)
from nemoserve.storage.faults import AccessRefusedError, EmptyFolderError

# These say nothing against a checkpoint, so it is tried again at the next look.
_NOT_THE_CHECKPOINTS_FAULT = (SourceUnavailableError, AccessRefusedError, OutputError)


class StartingPoint(NamedTuple):
    """The version that a model starts on."""

    model: PreparedModel
    record: VersionRecord  # For a model that follows no run, it has that one version.


def starting_point(
    name: str | None, args: ModelArgs, progress: Progress | None = None, runner: ShardRunner | None = None
) -> StartingPoint:
    """The recorded version of a model that follows a run, and else its checkpoint. `name` may be unknown."""
    if args.follow:
        require_well_formed_adapters(args)
        return FollowedRun(args, progress, runner).starting_point(name)
    source, prepared = prepare_source_and_folder(args, progress, runner)
    version = version_of(source, prepared)
    return StartingPoint(prepared, VersionRecord(layout="", versions=[version], serving=version.id))


def require_followable(source: CheckpointSource) -> None:
    if source.hugging_face:
        raise UnsupportedError(
            f"{source.name} is a Hugging Face model, and `follow` is for a run of NeMo or Megatron. Leave it out."
        )


def awaits_first_save(error: NemoserveError) -> bool:
    """Whether a run that gave this error has just not got that far."""
    return isinstance(error, NoFinishedSaveError | NoCheckpointError | EmptyFolderError)


@dataclass(frozen=True)
class FollowedRun:
    args: ModelArgs
    progress: Progress | None = None
    runner: ShardRunner | None = None

    def starting_point(self, name: str | None) -> StartingPoint:
        cache = open_cache(self.args.cache_dir)
        key = record_key(name or "", self.args)
        record = cache.version_records.read(key)
        if record is None:
            return self._first_version()
        version = record.start_version
        if prepared := cache.model_named(version.model or "") or self._convert_again(version):
            version.model = prepared.cache_name
            return StartingPoint(prepared, record)
        if record.pinned:
            raise ConfigError(
                f"The pinned version {version.id} is gone from the cache, and so is {version.checkpoint}. "
                f"Restore either, or drop the pin by deleting {cache.version_records.location_of(key)}."
            )
        return self._first_version()

    def next_version(self, record: VersionRecord) -> Version | None:
        """Convert and check the newest checkpoint that is later than the sound versions, and has not been refused."""
        for source in self._unseen_sources(record.versions):
            version = self._try_to_convert(source)
            if version is not None:
                return self._refused_unless_swappable(version, record)
        return None

    def _first_version(self) -> StartingPoint:
        """The newest checkpoint that is sound."""
        refused: list[Version] = []
        try:
            for source in self._unseen_sources([]):
                require_followable(source)
                version = self._try_to_convert(source)
                if version and version.error:
                    refused.insert(0, version)
                elif version:
                    version.is_proven = True  # A replica does not start unless it answers the probe.
                    prepared = replace(self._model_of(version), converted=True)
                    return StartingPoint(prepared, VersionRecord(layout_of(prepared), [version, *refused], version.id))
        except NemoserveError as error:
            if not awaits_first_save(error):
                raise
        if refused:
            raise CheckpointError(f"No checkpoint of the run can be served. The newest: {refused[-1].error}")
        raise SourceUnavailableError(f"The run in {self.args.checkpoint} has no finished checkpoint yet.")

    def _unseen_sources(self, versions: Sequence[Version]) -> Iterator[CheckpointSource]:
        seen = {version.files for version in versions}
        refused = {version.files for version in versions if version.error}
        latest = max((version.position or [] for version in versions if not version.error), default=[])
        for source in locate_newest_first(self.args.checkpoint, accept_hugging_face=True):
            files = files_digest(source)
            if files in refused:
                continue
            if files in seen:
                return
            position = position_in_run(source, step_of(source.name, source.content))
            if position and position <= latest:
                return
            yield source

    def _try_to_convert(self, source: CheckpointSource) -> Version | None:
        """None if the trainer has deleted or rewritten the checkpoint meanwhile."""
        try:
            return version_of(source, prepare_source(self.args, source, self.progress, self.runner))
        except NemoserveError as error:
            if source.has_changed():
                return None
            if isinstance(error, _NOT_THE_CHECKPOINTS_FAULT):
                raise
            return refused_version(source, str(error))

    def _refused_unless_swappable(self, version: Version, record: VersionRecord) -> Version:
        if version.error is None and layout_of(self._model_of(version)) != record.layout:
            differences = layout_differences(self._model_of(record.start_version), self._model_of(version))
            version.error = (
                f"It differs from the served model in more than its weights: {differences}. That takes new replicas, "
                "so serve it under another model's name."
            )
        return version

    def _convert_again(self, version: Version) -> PreparedModel | None:
        """Make a version whose model is gone from the cache, if the run still has its checkpoint."""
        for source in locate_newest_first(self.args.checkpoint):
            if source.name == version.checkpoint:
                remade = self._try_to_convert(source)
                return self._model_of(remade) if remade and remade.id == version.id and remade.model else None
        return None

    def _model_of(self, version: Version) -> PreparedModel:
        prepared = open_cache(self.args.cache_dir).model_named(version.model or "")
        if prepared is None:
            raise OutputError(f"The version {version.id} is gone from the cache. Something else deletes files there.")
        return prepared
