"""Run a batch on Ray, one model after another, so that each has all the devices."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import NoReturn

import ray
from tqdm import tqdm

from nemoserve.batch.index import ModelUse
from nemoserve.batch.journal import Journal
from nemoserve.batch.lines import Line
from nemoserve.batch.models import BatchModel, prepare_batch_model
from nemoserve.config import ModelArgs
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.model_folder import lease_from_cache
from nemoserve.engine.startup import start_vllm
from nemoserve.errors import EngineError, NemoserveError, did_you_mean
from nemoserve_ray.batch.pipeline import answer_pending_lines
from nemoserve_ray.connection import connected
from nemoserve_ray.model.placement import ON_THE_HEAD
from nemoserve_ray.model.shard_tasks import run_on_ray

_LONGEST_QUOTED_NAME = 200


def run_job(
    journal: Journal, configured: Mapping[str, ModelArgs], address: str | None, starter: EngineStarter = start_vllm
) -> None:
    """Give each pending line of the journal a record. `configured` holds the models that lines may name."""
    uses = journal.index.model_uses()
    named_models = {use.model for use in uses}
    needed = {name: args for name, args in configured.items() if name in named_models}
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as cleanup:
        if needed:
            cleanup.enter_context(connected(address))
        models = {name: _convert_on_head(name, args, uses) for name, args in needed.items()}
        for model in models.values():  # A model may wait hours for its turn, and must not be pruned meanwhile.
            cleanup.enter_context(lease_from_cache(model.args, model.folder, model.converted_adapters, model.url))
        _require_same_models(journal, models, uses)

        bar = cleanup.enter_context(_progress_bar(journal))
        for model in models.values():
            line_count = sum(use.pending for use in uses if use.model == model.name)
            if line_count:
                _run_model(journal, model, line_count, address == "local", starter, bar)

        journal.read_records()
        for line in journal.index.pending():
            journal.append(_record_of_unanswered(line, configured))
            bar.update()


def _convert_on_head(name: str, args: ModelArgs, uses: list[ModelUse]) -> BatchModel:
    """Convert where the service does, and before any device is reserved."""
    adapters = {use.adapter for use in uses if use.model == name and use.adapter is not None}
    try:
        model: BatchModel = ray.get(
            ray.remote(**ON_THE_HEAD)(prepare_batch_model).remote(name, args, adapters, run_on_ray)
        )
    except NemoserveError as error:
        cause = getattr(error, "cause", error)  # Ray wraps the error of a task in its traceback.
        raise NemoserveError(f"{name}: {cause}") from None
    return model


def _require_same_models(journal: Journal, models: Mapping[str, BatchModel], uses: list[ModelUse]) -> None:
    fingerprints = {}
    for use in uses:
        model = models.get(use.model)
        fingerprints[use.name] = model.fingerprint_of(use.adapter) if model else ""
    journal.require_same_models(fingerprints, answered={use.name: use.done for use in uses})


def _progress_bar(journal: Journal) -> "tqdm[NoReturn]":
    interval_s = 0.1 if sys.stderr.isatty() else 5
    index = journal.index
    return tqdm(total=index.count("lines"), initial=index.count("records"), unit="line", mininterval=interval_s)


def _run_model(
    journal: Journal, model: BatchModel, line_count: int, is_local: bool, starter: EngineStarter, bar: "tqdm[NoReturn]"
) -> None:
    started_at = ended_at = time.monotonic()
    running_s = 0.0
    with closing(answer_pending_lines(model, journal.index.path, line_count, is_local, starter)) as chunks:
        for chunk in chunks:
            journal.append(b"".join(chunk.records))
            bar.update(len(chunk.records))
            running_s = max(running_s, chunk.running_s)
            ended_at = time.monotonic()
    start_up_s = ended_at - started_at - running_s
    bar.write(f"{model.name}: {line_count:,} lines in {running_s:.1f} s, after {start_up_s:.1f} s of start-up")


def _record_of_unanswered(line: Line, configured: Mapping[str, ModelArgs]) -> bytes:
    """Once every model has run, the only lines left should be invalid ones and those for unknown models."""
    if line.problem:
        return line.refusal_record("invalid_line", line.problem)
    if line.model in configured:
        raise EngineError(f"Line {line.number} got no answer. The same command goes on from here.")
    name = line.model[:_LONGEST_QUOTED_NAME]
    known = f"The models are: {', '.join(configured) or 'none'}.{did_you_mean(name, configured)}"
    return line.refusal_record("model_not_found", f"The model {name!r} does not exist. {known}")
