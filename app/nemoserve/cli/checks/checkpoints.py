"""Check that a model's checkpoint and its adapters would be accepted. Nothing is converted or downloaded."""

from dataclasses import dataclass
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.merging import plan_merge
from nemoserve.adapters.planning import plan_adapter
from nemoserve.adapters.sources import AdapterSource, conflict_message, list_sources
from nemoserve.checkpoint.source import CheckpointSource, locate, location_without_download
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.paths import check_hub_id, check_location, local_path_hint
from nemoserve.config import ModelArgs
from nemoserve.conversion.caches import model_files, open_cache
from nemoserve.conversion.options import (
    ConversionOptions,
    require_mergeable,
    require_options_suit_hugging_face,
    resolve_options,
)
from nemoserve.engine.adapter_kinds import as_served
from nemoserve.engine.model_folder import conversion_options
from nemoserve.engine.model_kind import is_known_to_generate, is_known_to_pool
from nemoserve.engine.options import lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.following.run import awaits_first_save, require_followable
from nemoserve.storage import hub
from nemoserve.storage.archives import is_gzipped
from nemoserve.storage.blobs import Blob

_MAX_GZIP_BYTES = 256 * 2**20  # Listing a gzipped archive inflates all of it.
_CHECKED_LATER = "its shapes are checked when it starts"


@dataclass(frozen=True)
class CheckpointFacts:
    """What can be known of a checkpoint before it is converted. The defaults stand for one that was not read."""

    shape: ModelShape | None = None
    why_no_shape: str = f"it was not read; {_CHECKED_LATER}"
    adapter_base: AdapterBase | None = None  # The layers and shapes that its adapters must match.
    only_generates: bool = False  # True if it is known to do nothing but generate text.
    is_pooling: bool = False  # True if it is known to generate no text.


def check_checkpoint(args: ModelArgs, target: Target, findings: Findings) -> CheckpointFacts:
    """Check the checkpoint and the options for converting it, and return what was learned of the model."""
    if not _check_conversion_inputs(args, target, findings):
        return CheckpointFacts()

    try:
        location = location_without_download(args.checkpoint)
        if location is None:
            check_hub_id("checkpoint", args.checkpoint, findings)
            reason = f"{args.checkpoint} is no local path, so it will be fetched from the Hub; {_CHECKED_LATER}"
            return CheckpointFacts(why_no_shape=reason)
        source = locate(location, accept_hugging_face=True)
    except NemoserveError as error:
        if args.follow and awaits_first_save(error):
            findings.warn(f"args.checkpoint: the model will wait for the run's first checkpoint. {error}")
        else:
            _report_unreadable("checkpoint", args.checkpoint, error, target, findings)
        return CheckpointFacts()

    try:
        if args.follow:
            require_followable(source)
        if args.merge:
            require_mergeable(source, args.weight_storage)
        if source.hugging_face:
            return _read_hugging_face_model(source, args)
        return _read_nemo_checkpoint(source, args, target, findings)
    except NemoserveError as error:
        _report_refused("checkpoint", error, findings)
        return CheckpointFacts()


def _check_conversion_inputs(args: ModelArgs, target: Target, findings: Findings) -> bool:
    """Check the paths and options that conversion starts from, and return whether the checkpoint can be read next."""
    locations = {
        "checkpoint": args.checkpoint,
        "tokenizer": args.tokenizer,
        "training_config": args.training_config,
        "image_processor": args.image_processor,
    }
    # A list, so that every missing path is reported and not only the first.
    readable = [check_location(key, location, target, findings) for key, location in locations.items() if location]
    try:
        resolve_options(model_type=args.model_type)
    except NemoserveError as error:
        _report_unreadable("model_type", "", error, target, findings)
        return False
    if not all(readable):
        return False

    # One option at a time, so that an error names the key at fault.
    for key in ("training_config", "tokenizer", "image_processor"):
        try:
            resolve_options(**{key: locations[key]})  # type: ignore[arg-type]
        except NemoserveError as error:
            _report_unreadable(key, locations[key] or "", error, target, findings)
            return False
    return True


def _read_hugging_face_model(source: CheckpointSource, args: ModelArgs) -> CheckpointFacts:
    require_options_suit_hugging_face(source, conversion_options(args), args.weight_storage)
    if "://" in source.name:
        return CheckpointFacts(why_no_shape=f"it is in an object store; {_CHECKED_LATER}")
    folder = Path(source.name)
    shape = ModelShape.from_folder(folder)
    adapter_base = AdapterBase.from_folder(folder) if args.has_adapters else None
    files = model_files(folder, url=None)
    return CheckpointFacts(
        shape, adapter_base=adapter_base, only_generates=is_known_to_generate(files), is_pooling=is_known_to_pool(files)
    )


def _read_nemo_checkpoint(
    source: CheckpointSource, args: ModelArgs, target: Target, findings: Findings
) -> CheckpointFacts:
    content = source.content
    if isinstance(content, Blob) and content.size > _MAX_GZIP_BYTES and is_gzipped(content):
        return CheckpointFacts(why_no_shape=f"it is a large gzipped archive; {_CHECKED_LATER}")
    plan = open_cache(args.cache_dir).plan_without_weights(source, conversion_options(args))
    if args.merge and (adapter := _locate_adapter("merge", args.merge, target, findings)):
        try:
            plan = plan_merge(plan, adapter, scratch=None, check_values=False)
        except NemoserveError as error:
            _report_refused("merge", error, findings)
    for note in plan.notes:
        findings.warn(f"args.checkpoint: {note}")
    shape = ModelShape.from_config(plan.config, plan.weight_bytes)
    generates = plan.task == "generate"
    return CheckpointFacts(
        shape, adapter_base=AdapterBase.from_plan(plan), only_generates=generates, is_pooling=not generates
    )


def check_adapters(args: ModelArgs, checkpoint: CheckpointFacts, target: Target, findings: Findings) -> None:
    """Check that each adapter that the config names can be read, and matches the base model.

    Those in `adapter_dir` come and go, and the service checks them as they do. Here only their names are checked.
    """
    if args.adapter_dir:
        _check_adapter_dir(args, args.adapter_dir, target, findings)
    for name, location in sorted(args.adapters.items()):
        source = _locate_adapter(f"adapters.{name}", location, target, findings)
        if source is None or not checkpoint.adapter_base or not checkpoint.shape:
            continue
        try:
            max_rank = lora_options(args, checkpoint.shape)["max_lora_rank"]
            plan_adapter(source, as_served(checkpoint.adapter_base, args), ConversionOptions(), max_rank=max_rank)
        except NemoserveError as error:
            _report_refused(f"adapters.{name}", error, findings)


def _locate_adapter(key: str, location: str, target: Target, findings: Findings) -> CheckpointSource | None:
    """Find an adapter's files. Return None if they are on the Hub, or after reporting why they cannot be read."""
    if not check_location(key, location, target, findings):
        return None
    try:
        if hub.parse_hub_path(location):
            if location_without_download(location) is None:
                check_hub_id(key, location, findings)
            return None
        name = key.removeprefix("adapters.")
        (adapter_source,) = list_sources({name: location}, None)[name]
        return adapter_source.locate()
    except NemoserveError as error:
        _report_unreadable(key, location, error, target, findings)
        return None


def _check_adapter_dir(args: ModelArgs, folder: str, target: Target, findings: Findings) -> None:
    """Check that the folder exists, and that no two adapters would get the same name."""
    try:
        sources_by_name = list_sources({}, folder)
    except NemoserveError as error:
        _report_unreadable("adapter_dir", folder, error, target, findings)
        return
    if "://" not in folder and not Path(folder).expanduser().is_dir():
        if target.for_cluster:
            findings.skip(f"args.adapter_dir: {folder} is not on this machine.")
        else:
            findings.warn(f"the adapter_dir {folder} does not exist yet.")
    for name, sources in sorted(sources_by_name.items()):
        if name in args.adapters:
            sources = [*sources, AdapterSource(args.adapters[name], None, configured=True)]
        if len(sources) > 1:
            findings.mistake(f"args.adapter_dir: {conflict_message(name, sources)}")


def _report_unreadable(key: str, location: str, error: NemoserveError, target: Target, findings: Findings) -> None:
    """Report that what the setting `key` names could not be found or opened."""
    is_url = "://" in location
    is_hub_id = not is_url and hub.parse_hub_path(location) is not None
    problem = str(error)
    if is_hub_id:
        problem += local_path_hint(location)

    if isinstance(error, SourceUnavailableError):
        findings.warn(problem)
    elif target.for_cluster and (is_url or is_hub_id) and isinstance(error, ConfigError):
        findings.skip(f"args.{key}: this machine cannot read it. {problem}")  # The cluster has its own credentials.
    else:
        findings.mistake(f"args.{key}: {problem}")


def _report_refused(key: str, error: NemoserveError, findings: Findings) -> None:
    """Report that a checkpoint was found, but its conversion could not be planned."""
    if isinstance(error, SourceUnavailableError):
        findings.warn(error)
    else:
        findings.mistake(f"args.{key}: {error}")
