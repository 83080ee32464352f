"""The ingress's picture of a model's versions."""

import asyncio
import time
from contextlib import suppress

from nemoserve.conversion.version_records import VersionRecord
from nemoserve.following import history
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.adapter_directory import CallConverter
from nemoserve_ray.ingress.responses import ApiError

_PASSED_OVER_FOR_S = 0.5
_CONVERTER_TIMEOUT_S = 2


class ModelVersions:
    def __init__(self, model: str, call_converter: CallConverter) -> None:
        self.record: VersionRecord | None = None  # None until the model is deployed.
        self.follows = False
        self.fault: str | None = None  # Why the Converter's last look at the run failed.
        self._model_name = model
        self._call_converter = call_converter
        self._swapping_replica = ""
        self._swapping_until = 0.0

    def status(self) -> JsonObject:
        """The versions' part of `/status`."""
        if self.record is None:
            return {"version": None, "checkpoint": None, "step": None, "follow": None}
        serving = self.record[self.record.serving]
        following = {"pinned": self.record.pinned, "rolling_out": self.record.target, "error": self._last_error()}
        return {
            "version": serving.id,
            "checkpoint": serving.checkpoint,
            "step": serving.step,
            "follow": following if self.follows else None,
        }

    async def listing(self) -> list[JsonObject]:
        """It comes from the Converter if that answers, since another ingress may just have changed it."""
        if self.follows:
            with suppress(ApiError, TimeoutError):
                self.record = await asyncio.wait_for(self._call_converter("versions"), _CONVERTER_TIMEOUT_S)
        return history.listing(self.record) if self.record else []

    async def command(self, method: str, *arguments: object) -> list[JsonObject]:
        """Have the Converter pin, unpin or roll back. Returns the versions as they are then."""
        if not self.follows:
            message = f"The model {self._model_name!r} has one version. Give it `follow` in the serve config."
            raise ApiError(409, "not_following", message)
        record: VersionRecord = await self._call_converter(method, *arguments)
        self.record = record
        return history.listing(record)

    async def ask_for(self, version: str) -> bool:
        """Ask that some replica take a version that none has any more. Returns whether that may happen."""
        if not self.follows:
            return False
        try:
            return bool(await self._call_converter("offer_version", version))
        except ApiError:  # The Converter is away, and is asked again.
            return True

    def note_swapping(self, replica: str) -> None:
        self._swapping_replica = replica
        self._swapping_until = time.monotonic() + _PASSED_OVER_FOR_S

    def replicas_to_avoid(self) -> tuple[str, ...]:
        """A replica that is about to swap has the least load, and would otherwise be tried first by every request."""
        return (self._swapping_replica,) if time.monotonic() < self._swapping_until else ()

    def _last_error(self) -> str | None:
        assert self.record is not None
        newest = self.record.versions[-1]
        return self.fault or (f"{newest.checkpoint} was refused. {newest.error}" if newest.error else None)
