"""Before a model is deployed, an actor that holds no device fetches and converts its checkpoint."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ray

from nemoserve.adapters.base import AdapterBase
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import NemoserveError, SourceUnavailableError
from nemoserve_ray import ray_internals
from nemoserve_ray.model.placement import ON_THE_HEAD

MAX_LOST_CONVERTERS = 3
_FIRST_DELAY_S, _LONGEST_DELAY_S = 2, 60

T = TypeVar("T")


class ModelConverter:
    def __init__(self, args: ModelArgs) -> None:
        self._args = args

    def prepare(self, note_key: str) -> tuple[Path, ModelShape, bool] | NemoserveError:
        """Errors are returned, because Ray would wrap them in a traceback."""
        reported_at = 0.0

        def report(done: int, total: int) -> None:
            nonlocal reported_at
            if time.monotonic() - reported_at > 1:
                reported_at = time.monotonic()
                ray_internals.write_note(note_key, {"percent": 100 * done // total})

        try:
            prepared = prepare_folder(self._args, report)
            if prepared.converted:
                print(f"nemoserve: converted {self._args.checkpoint} into {prepared.folder}")
            if self._args.has_adapters:
                AdapterBase.from_folder(prepared.folder)  # It refuses a model that adapters cannot be checked against.
            return prepared.folder, ModelShape.from_folder(prepared.folder), prepared.converted
        except NemoserveError as error:
            return error


def prepare_model(args: ModelArgs, note_key: str) -> tuple[Path, ModelShape, bool]:
    def attempt() -> tuple[Path, ModelShape, bool]:
        for _ in range(MAX_LOST_CONVERTERS):
            converter: Any = ray.remote(**ON_THE_HEAD)(ModelConverter).remote(args)
            try:
                result: tuple[Path, ModelShape, bool] | NemoserveError = ray.get(converter.prepare.remote(note_key))
            except ray.exceptions.RayActorError as error:
                lost = error
                continue
            finally:
                ray.kill(converter)
            if isinstance(result, NemoserveError):
                raise result
            return result
        raise NemoserveError(f"The Converter was lost {MAX_LOST_CONVERTERS} times. Check its node's memory. {lost}")

    ray_internals.write_note(note_key, None)
    try:
        return until_available(attempt, lambda message: ray_internals.write_note(note_key, {"error": message}))
    finally:
        ray_internals.write_note(note_key, None)


def until_available(
    attempt: Callable[[], T], report: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
) -> T:
    """Serve never builds a failed application again, so a source that is down is waited for, however long."""
    delay = _FIRST_DELAY_S
    while True:
        try:
            return attempt()
        except SourceUnavailableError as error:
            report(f"{error} nemoserve keeps trying.")
            sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY_S)
