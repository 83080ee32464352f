"""`convert` and `verify`, for a model, an adapter or the two merged."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nemoserve.checkpoint.source import CheckpointSource, locate, passing_over_deleted
from nemoserve.conversion.options import ConversionOptions, resolve_options
from nemoserve.conversion.output import staged_output
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.verification import ConvertedFolder
from nemoserve.conversion.writing import write_plan
from nemoserve.errors import ConfigError, OutputError
from nemoserve.local.conversion_job import ConversionJob
from nemoserve.storage.addresses import is_address
from nemoserve.storage.locations import store_of

if TYPE_CHECKING:
    from nemoserve.conversion.shard_jobs import ShardRunner

logger = logging.getLogger(__name__)


def convert(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    model_type: str | None = None,
    tokenizer: str | Path | None = None,
    training_config: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    harmless_settings: Iterable[str] = (),
    image_processor: str | Path | None = None,
    base: str | Path | None = None,
    merge: str | Path | None = None,
    progress: Progress | None = None,
    shard_runner: "ShardRunner | None" = None,
) -> Path | str:
    """Convert a checkpoint of NeMo or Megatron into a folder that transformers and vLLM load, and return that folder.

    With `base`, `checkpoint` is a LoRA adapter of that model, and the folder is one that PEFT and vLLM load. With
    `merge`, that adapter is folded into the model.

    `out` must be new, empty or an earlier conversion, which is replaced. If it is an address in a bucket, the result is
    that address. A `shard_runner` has the weights written elsewhere, such as on a Ray cluster.

    Raises a `NemoserveError` that names the cause and the remedy for whatever cannot be converted exactly, and logs a
    warning for what converts with a caveat.
    """
    folder = store_of(os.fspath(out))[1] if is_address(os.fspath(out)) else Path(out).expanduser().absolute()
    options = resolve_options(
        dtype=dtype,
        model_type=model_type,
        tokenizer=tokenizer,
        training_config=training_config,
        overrides=overrides,
        harmless_settings=harmless_settings,
        image_processor=image_processor,
    )

    def convert_source(source: CheckpointSource) -> ConversionPlan:
        job = ConversionJob.from_locations(source, base, merge)
        if job.has_input_at(folder):
            raise OutputError(f"{folder} is also an input, and would be replaced. Choose another folder.")
        if not isinstance(folder, Path) or shard_runner is not None:
            return _convert_in_shards(job, options, folder, shard_runner, progress)
        with staged_output(folder) as staging:
            plan = job.plan(options, scratch=staging)
            write_plan(plan, staging, progress)
            job.refuse_if_changed()
        return plan

    plan = passing_over_deleted(lambda: locate(os.fspath(checkpoint)), convert_source)
    for note in plan.notes:
        logger.warning("%s", note)
    return folder


def _convert_in_shards(
    job: ConversionJob,
    options: ConversionOptions,
    out: Path | str,
    runner: "ShardRunner | None",
    progress: Progress | None,
) -> ConversionPlan:
    # These take half a second to import, which a conversion on one disk does without.
    from nemoserve.conversion.bucket_output import write_to_bucket
    from nemoserve.conversion.shard_jobs import run_here, write_in_shards

    if isinstance(out, str):
        plan = job.plan(options)
        write_to_bucket(plan, job.weight_sources, out, runner or run_here, progress)
        return plan
    with staged_output(out, resumable=True) as staging:
        plan = job.plan(options, scratch=staging)
        write_in_shards(plan, job.weight_sources, staging, runner or run_here, progress)
    return plan


def verify(
    job: ConversionJob, folder: Path | str, requested: ConversionOptions, progress: Progress | None = None
) -> ConversionPlan:
    """Check that `folder` holds what the job converts to, and return the plan that it was compared with.

    The options of the conversion are read from the folder, so `requested` need not repeat them. Raises a
    `DifferenceError` that names the first difference.
    """
    converted = ConvertedFolder(folder)
    options = converted.options_used(requested)
    if job.merge is None and converted.has_merged_adapter():
        raise ConfigError(f"{folder} has an adapter merged into it. Name that adapter by `--merge`.")
    plan = job.plan(options)
    # A tokenizer that was supplied to the conversion, and is not supplied again, has no source to be compared with.
    tokenizer_lacks_source = requested.tokenizer is None and options.tokenizer is not None
    converted.compare_with(plan, progress, compare_tokenizer=not tokenizer_lacks_source)
    return plan
