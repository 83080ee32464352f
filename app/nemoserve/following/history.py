"""The changes that can be made to a model's `VersionRecord`, and how it is shown."""

from collections.abc import Collection

from nemoserve.conversion.version_records import Version, VersionRecord
from nemoserve.errors import RefusedError
from nemoserve.json_types import JsonObject

_OLD_REFUSALS_LISTED = 10
_MAX_ID_SHOWN = 200


def add(record: VersionRecord, version: Version) -> None:
    """List a checkpoint that has been converted or refused. Unless a version is pinned, a sound one is rolled out."""
    known = next((known for known in record.versions if known.id == version.id), None)
    if known and (known.error or known.position):  # The same step, saved or copied again.
        known.files = version.files
        if version.model != known.model:
            _forget_model(record, version)
        return
    if known:  # A file that is written over has gone back to earlier weights.
        record.versions.remove(known)
        version.is_proven = known.is_proven
    record.versions = [other for other in record.versions if not _is_earlier_attempt(other, version)]
    record.versions.append(version)
    if version.error:
        _forget_model(record, version)
    if all(other.position for other in record.versions):
        record.versions.sort(key=lambda other: other.position or [])
    if not version.error and not record.pinned:
        _aim_at(record, version)


def _is_earlier_attempt(other: Version, version: Version) -> bool:
    return other.model is None and other.checkpoint == version.checkpoint


def refuse(record: VersionRecord, version_id: str, error: str, *, may_be_tried_again: bool) -> None:
    """Stop the rollout of a version. The replicas that have it go back."""
    if record.target != version_id:
        return
    version = record[version_id]
    version.error = error
    if not may_be_tried_again:
        _forget_model(record, version)
    record.target = None
    if record.pinned:
        record.pinned = record.serving


def pin(record: VersionRecord, version_id: str) -> None:
    version = next((version for version in record.versions if version.id == version_id), None)
    if version is None:
        choices = ", ".join(version.id for version in record.versions if version.model)
        message = f"There is no version {version_id[:_MAX_ID_SHOWN]!r}. The versions are: {choices}."
        raise RefusedError(message, 404, "version_not_found")
    if version.model is None:
        raise RefusedError(f"The version {version.id} was refused. {version.error}", 409, "version_refused")
    version.error = None
    record.pinned = version.id
    _aim_at(record, version)


def unpin(record: VersionRecord) -> None:
    record.pinned = None
    _aim_at(record, _sound_versions(record)[-1])


def roll_back(record: VersionRecord) -> None:
    version = _version_before(record, record.start_version)
    if version is None:
        message = f"No version before {record.start_version.id} has been served and kept. Pin another, if there is one."
        raise RefusedError(message, 409, "no_earlier_version")
    pin(record, version.id)


def drop_old_versions(record: VersionRecord, keep: int, in_use: Collection[str]) -> None:
    """Drop all but the newest `keep`, save those that are served or pinned, and the one that a rollback would take."""
    spared = {record.serving, record.target, record.pinned, *in_use}
    spared |= {version.id for version in _sound_versions(record)[-keep:]}
    if previous := _version_before(record, record.start_version):
        spared.add(previous.id)
    spared.add(record.versions[-1].id)  # If its swap failed, it may be tried again.
    for version in record.versions:
        if version.id not in spared:
            _forget_model(record, version)
    # A refusal that is newer than every sound version stays listed, or its checkpoint would be tried again.
    newest_sound = record.versions.index(_sound_versions(record)[-1])
    old_refusals = [version for version in record.versions[:newest_sound] if version.error and not version.model]
    unlisted = old_refusals[:-_OLD_REFUSALS_LISTED]
    record.versions = [
        version for version in record.versions if (version.model or version.error) and version not in unlisted
    ]


def note_removed(record: VersionRecord, model: str) -> None:
    record.to_remove = [other for other in record.to_remove if other != model]


def listing(record: VersionRecord) -> list[JsonObject]:
    """The versions as users see them."""
    return [_entry(record, version) for version in record.versions]


def _entry(record: VersionRecord, version: Version) -> JsonObject:
    entry: JsonObject = {"version": version.id, "checkpoint": version.checkpoint, "step": version.step}
    if version.error:
        return entry | {"state": "refused", "pinned": False, "error": version.error}
    state = {record.target: "rolling_out", record.serving: "serving"}.get(version.id, "ready")
    return entry | {"state": state, "pinned": version.id == record.pinned}


def _aim_at(record: VersionRecord, version: Version) -> None:
    record.target = None if version.id == record.serving else version.id


def _sound_versions(record: VersionRecord) -> list[Version]:
    return [version for version in record.versions if version.model and not version.error]


def _version_before(record: VersionRecord, version: Version) -> Version | None:
    sound = _sound_versions(record)
    earlier = [other for other in sound[: sound.index(version)] if other.is_proven]
    return earlier[-1] if earlier else None


def _forget_model(record: VersionRecord, version: Version) -> None:
    if version.model and version.model not in record.to_remove:
        record.to_remove.append(version.model)
    version.model = None
