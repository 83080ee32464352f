"""The ingress's copy of the list of a model's adapters, which it follows from the model's Converter."""

import asyncio
import logging
import os
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from nemoserve.adapters.views import AdapterState, AdapterView
from nemoserve.background import keep_running
from nemoserve.errors import did_you_mean
from nemoserve.protocol.calls import AdapterRef
from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN, ApiError
from nemoserve_ray.model.adapter_feed import GONE_AFTER_S, Snapshot

CallConverter = Callable[..., Awaitable[Any]]
"""Takes the name of one of the Converter's methods, and then its arguments. Serve calls methods by name, untyped."""

IsShown = Callable[[str], bool]
"""Whether an adapter of this name exists for the caller. One that does not gets the same answers as a missing one."""

_MAX_ADAPTERS_LISTED = 20  # In the error for an adapter that does not exist.
_MAX_SPELLINGS_COMPARED = 200
_CLIENT_RETRY_AFTER_S = 10
_ASK_AGAIN_AFTER_S = 1
_ANY_ADAPTER = "*"  # In `/status`, for an error that is not of one adapter.

logger = logging.getLogger("ray.serve")


def _always(name: str) -> bool:
    return True


class AdapterDirectory:
    """Looks up adapters by name without asking the Converter, and tells the Converter which versions are in use."""

    def __init__(self, model: str, call_converter: CallConverter) -> None:
        self._model_name = model
        self.call_converter = call_converter
        self.snapshot: Snapshot | None = None  # None until the Converter has answered.
        self.hits = 0  # Requests whose replica had their adapter loaded already.
        self.misses = 0
        self._requests_by_version: Counter[str] = Counter()
        self._snapshot_changed = asyncio.Event()
        self._follow_task: asyncio.Task[None] | None = None

    @property
    def views(self) -> dict[str, AdapterView]:
        """The state of each adapter, by name."""
        return self.snapshot.adapters if self.snapshot else {}

    @property
    def enabled(self) -> bool:
        return self._follow_task is not None

    def enable(self, enabled: bool) -> None:
        """Start or stop following the Converter, according to whether the deployed model takes adapters."""
        if enabled and self._follow_task is None:
            description = f"follows the adapters of {self._model_name!r}"
            self._follow_task = keep_running(self._follow_converter, description, logger)
        elif not enabled and self._follow_task is not None:
            self._follow_task.cancel()
            self._follow_task = None
            self.snapshot = None

    def usable_names(self, is_shown: IsShown = _always) -> list[str]:
        """The adapters that a request may name, sorted."""
        return sorted(name for name, view in self.views.items() if view.usable and is_shown(name))

    def ready_view(self, name: str, is_shown: IsShown = _always) -> AdapterView:
        """The state of an adapter that a request may name. For any other, this raises an error that says why not."""
        view = self.views.get(name)
        if view is None or not is_shown(name):
            raise self._unknown_adapter_error(name, is_shown)
        if not view.usable:
            raise self._unusable_adapter_error(name, view)
        return view

    async def until_decided(self, name: str | None) -> None:
        """Wait while the adapters are not known yet, or while this one waits for its turn to be converted."""
        while self.enabled and (self.snapshot is None or self._is_queued(name)):
            with suppress(TimeoutError):
                async with asyncio.timeout(_ASK_AGAIN_AFTER_S):
                    snapshot_changed = self._snapshot_changed  # Taken first, since the change may come during the call.
                    if self.snapshot:
                        with suppress(ApiError):
                            await self.call_converter("hurry", name)
                    await snapshot_changed.wait()

    @asynccontextmanager
    async def use(self, name: str, is_shown: IsShown = _always) -> AsyncIterator[AdapterRef]:
        """Give the adapter's present version, which the Converter keeps on disk for as long as this block lasts."""
        version = self.ready_view(name, is_shown).version
        assert self.snapshot is not None
        assert version is not None
        self._requests_by_version[version] += 1
        try:
            folder = os.path.join(self.snapshot.folder, version)
            yield AdapterRef(f"{self._model_name}:{name}", version, folder, self.snapshot.base_fingerprint)
        finally:
            self._requests_by_version[version] -= 1
            if not self._requests_by_version[version]:
                del self._requests_by_version[version]

    def count_request(self, hit: bool) -> None:
        if hit:
            self.hits += 1
        else:
            self.misses += 1

    def status(self, is_shown: IsShown = _always) -> dict[str, object]:
        """The adapters' part of `/status`: how many are in each state, and what is wrong with which."""
        views = {name: view for name, view in self.views.items() if is_shown(name)}
        errors = {
            name: view.error for name, view in views.items() if view.error and view.state is not AdapterState.ARRIVING
        }
        if self._scan_fault:
            errors[_ANY_ADAPTER] = self._scan_fault_for(is_shown)
        adapters_by_state = Counter(view.state for view in views.values())
        return {
            **{state: adapters_by_state[state] for state in AdapterState},
            "hits": self.hits,
            "misses": self.misses,
            "errors": errors,
        }

    async def _follow_converter(self) -> None:
        """Long-poll the Converter for changes. While it is away, the adapters go on being served as they were."""
        listener_id = uuid.uuid4().hex
        while True:
            revision = self.snapshot.revision if self.snapshot else None
            versions_in_use = list(self._requests_by_version)
            try:
                async with asyncio.timeout(GONE_AFTER_S):
                    snapshot = await self.call_converter("next_snapshot", listener_id, revision, versions_in_use)
            except Exception as error:
                logger.warning("The Converter of %r did not answer: %r", self._model_name, error)
                await asyncio.sleep(_ASK_AGAIN_AFTER_S)
                continue
            if snapshot is not None:
                self.snapshot = snapshot
                self._snapshot_changed.set()
                self._snapshot_changed = asyncio.Event()

    @property
    def _scan_fault(self) -> str | None:
        """Why the Converter could not look through the adapters, if it could not."""
        return self.snapshot.fault if self.snapshot else None

    def _is_queued(self, name: str | None) -> bool:
        return name is not None and name in self.views and self.views[name].state is AdapterState.QUEUED

    def _scan_fault_for(self, is_shown: IsShown) -> str:
        """The cause may name any file of the folder."""
        return str(self._scan_fault) if is_shown(_ANY_ADAPTER) else "Its adapters' folder cannot be read."

    def _unknown_adapter_error(self, name: str, is_shown: IsShown) -> ApiError:
        subject = self._subject_of_error(name)
        if self._scan_fault:
            return _unavailable_error(f"{subject} cannot be looked for now: {self._scan_fault_for(is_shown)}")
        known = self.usable_names(is_shown)
        listed = ", ".join(known[:_MAX_ADAPTERS_LISTED]) or "none"
        if len(known) > _MAX_ADAPTERS_LISTED:
            listed += f" and {len(known) - _MAX_ADAPTERS_LISTED} more in /v1/models"
        suggestion = did_you_mean(name[:MAX_NAME_SHOWN], known[:_MAX_SPELLINGS_COMPARED])
        message = f"{subject} does not exist. Its adapters are: {listed}.{suggestion}"
        return ApiError(404, "model_not_found", message, param="model")

    def _unusable_adapter_error(self, name: str, view: AdapterView) -> ApiError:
        subject = self._subject_of_error(name)
        if view.state is AdapterState.UNAVAILABLE:
            return _unavailable_error(f"{subject} cannot be served now: {view.error}")
        if view.state is AdapterState.ARRIVING:
            message = f"{subject} seems to be still being copied."
            if view.error:
                message += f" If the copy has ended: {view.error}"
            return ApiError(404, "model_not_found", message, param="model")
        message = f"{subject} cannot be served: {view.error}"
        if view.state is AdapterState.CONFLICT:
            return ApiError(409, "adapter_conflict", message, param="model")
        return ApiError(422, "invalid_adapter", message, param="model")

    def _subject_of_error(self, name: str) -> str:
        return f"The adapter {name[:MAX_NAME_SHOWN]!r} of {self._model_name!r}"


def _unavailable_error(cause: str) -> ApiError:
    message = f"{cause} nemoserve keeps trying."
    return ApiError(503, "adapter_unavailable", message, param="model", retry_after_s=_CLIENT_RETRY_AFTER_S)
