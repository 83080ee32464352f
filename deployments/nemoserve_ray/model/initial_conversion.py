"""Fetch and convert a model's checkpoint before it is deployed, in an actor that holds no device."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import ray

from nemoserve.config import ModelArgs
from nemoserve.conversion.version_records import VersionRecord
from nemoserve.engine.model_folder import adapter_base
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import NemoserveError, SourceUnavailableError
from nemoserve.following.run import starting_point
from nemoserve_ray import ray_internals
from nemoserve_ray.model.placement import ON_THE_HEAD
from nemoserve_ray.model.shard_tasks import run_on_ray

MAX_LOST_CONVERTERS = 3
_FIRST_DELAY_S = 2
_LONGEST_DELAY_S = 60
_PROGRESS_INTERVAL_S = 1

T = TypeVar("T")


class ServableModel(NamedTuple):
    """A model folder that vLLM can load."""

    folder: Path
    shape: ModelShape
    converted_now: bool  # False if it was in the cache, or needed no conversion.
    record: VersionRecord
    url: str | None = None  # Set if it lies in a bucket.


class ModelConverter:
    """The actor. It lives for one conversion; the `Converter` deployment then looks after the result."""

    def __init__(self, name: str | None, args: ModelArgs) -> None:
        self._name = name
        self._args = args

    def prepare(self, note_key: str) -> ServableModel | NemoserveError:
        """An error is returned and not raised, because Ray would wrap it in a traceback."""
        reported_at = 0.0

        def report_progress(done: int, total: int) -> None:
            nonlocal reported_at
            if time.monotonic() - reported_at > _PROGRESS_INTERVAL_S:
                reported_at = time.monotonic()
                ray_internals.write_note(note_key, {"percent": 100 * done // total})

        try:
            prepared, record = starting_point(self._name, self._args, report_progress, run_on_ray)
            folder, url = prepared.folder, prepared.url
            if prepared.converted:
                print(f"nemoserve: converted {self._args.checkpoint} into {url or folder}")
            if self._args.has_adapters:
                adapter_base(self._args, folder, url)  # It refuses a model that adapters cannot be checked against.
            return ServableModel(folder, ModelShape.from_folder(folder, url), prepared.converted, record, url)
        except NemoserveError as error:
            return error


def prepare_model(args: ModelArgs, note_key: str) -> ServableModel:
    """Wait for the conversion. Its progress is in the note under `note_key` meanwhile."""
    ray_internals.write_note(note_key, None)
    try:
        return until_available(
            attempt=lambda: _convert_in_actor(args, note_key),
            report=lambda message: ray_internals.write_note(note_key, {"error": message}),
        )
    finally:
        ray_internals.write_note(note_key, None)


def _convert_in_actor(args: ModelArgs, note_key: str) -> ServableModel:
    for _ in range(MAX_LOST_CONVERTERS):
        converter = ray.remote(**ON_THE_HEAD)(ModelConverter).remote(ray_internals.application_being_built(), args)
        try:
            result: ServableModel | NemoserveError = ray.get(converter.prepare.remote(note_key))
        except ray.exceptions.RayActorError as error:
            last_loss = error
            continue
        finally:
            ray.kill(converter)
        if isinstance(result, NemoserveError):
            raise result
        return result
    raise NemoserveError(f"The Converter was lost {MAX_LOST_CONVERTERS} times. Check its node's memory. {last_loss}")


def until_available(
    attempt: Callable[[], T], report: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
) -> T:
    """Try again for as long as the checkpoint's store is down, since Serve never builds a failed application again."""
    delay = _FIRST_DELAY_S
    while True:
        try:
            return attempt()
        except SourceUnavailableError as error:
            report(f"{error} nemoserve keeps trying.")
            sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY_S)
