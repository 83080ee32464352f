"""Whether a model's checkpoint and its named adapters would be accepted. Nothing is converted or downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.planning import plan_adapter
from nemoserve.adapters.sources import AdapterSource, conflict_message, list_sources
from nemoserve.checkpoint.source import CheckpointSource, locate, without_download
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.paths import can_be_read, check_hub_id, local_path_hint
from nemoserve.config import ModelArgs
from nemoserve.conversion.model_plan import (
    ConversionOptions,
    plan_model,
    require_options_suit_hugging_face,
    resolve_options,
)
from nemoserve.engine.model_folder import conversion_options
from nemoserve.engine.options import lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.storage import hub
from nemoserve.storage.archives import is_gzipped
from nemoserve.storage.blobs import Blob

_MAX_GZIP_BYTES = 256 * 2**20  # Listing a gzipped archive inflates all of it.
_LATER = "its shapes are checked when it starts"


@dataclass(frozen=True)
class Model:
    """What can be known of a checkpoint before it is converted."""

    shape: ModelShape | None = None
    why_no_shape: str = f"it was not read; {_LATER}"
    base: AdapterBase | None = None  # What its adapters are checked against.
    only_generates: bool = False


def read_model(args: ModelArgs, target: Target, findings: Findings) -> Model:
    locations = {key: getattr(args, key) for key in ("checkpoint", "tokenizer", "training_config")}
    readable = [can_be_read(key, location, target, findings) for key, location in locations.items() if location]
    key = "model_type"
    try:
        resolve_options(model_type=args.model_type)
        if not all(readable):
            return Model()
        for key in ("training_config", "tokenizer"):
            resolve_options(**{key: locations[key]})
        key = "checkpoint"
        if (location := without_download(args.checkpoint)) is None:
            check_hub_id(key, args.checkpoint, findings)
            why = f"{args.checkpoint} is no local path, so it will be fetched from the Hub; {_LATER}"
            return Model(why_no_shape=why)
        located = locate(location, accept_hugging_face=True)
    except NemoserveError as error:
        _report_unread(key, locations.get(key) or "", error, target, findings)
        return Model()
    try:
        return _hugging_face_model(located, args) if located.hugging_face else _nemo_model(located, args)
    except SourceUnavailableError as error:
        findings.warn(error)
    except NemoserveError as error:
        findings.mistake(f"args.checkpoint: {error}")
    return Model()


def _hugging_face_model(located: CheckpointSource, args: ModelArgs) -> Model:
    require_options_suit_hugging_face(located, conversion_options(args), args.weight_storage)
    if "://" in located.name:
        return Model(why_no_shape=f"it is in an object store; {_LATER}")
    folder = Path(located.name)
    shape = ModelShape.from_folder(folder)
    architectures = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    # sentence-transformers marks an embedder by this file, whatever its architecture is called.
    only_generates = str(architectures[0]).endswith("ForCausalLM") and not (folder / "modules.json").exists()
    return Model(
        shape, base=AdapterBase.from_folder(folder) if args.has_adapters else None, only_generates=only_generates
    )


def _nemo_model(located: CheckpointSource, args: ModelArgs) -> Model:
    content = located.content
    if isinstance(content, Blob) and content.size > _MAX_GZIP_BYTES and is_gzipped(content):
        return Model(why_no_shape=f"it is a large gzipped archive; {_LATER}")
    plan = plan_model(located, conversion_options(args), for_listing=True)
    shape = ModelShape.from_config(plan.config, plan.weight_bytes)
    return Model(shape, base=AdapterBase.from_plan(plan), only_generates=plan.task == "generate")


def check_adapters(args: ModelArgs, model: Model, target: Target, findings: Findings) -> None:
    """Those that the config names. Those in `adapter_dir` come and go, and are checked as they do."""
    if args.adapter_dir:
        _check_adapter_dir(args, args.adapter_dir, target, findings)
    for name, location in sorted(args.adapters.items()):
        key = f"adapters.{name}"
        if not can_be_read(key, location, target, findings):
            continue
        try:
            if hub.parse_hub_path(location):
                if without_download(location) is None:
                    check_hub_id(key, location, findings)
                continue
            (source,) = list_sources({name: location}, None)[name]
            located = source.locate()
        except NemoserveError as error:
            _report_unread(key, location, error, target, findings)
            continue
        try:
            if model.base and model.shape:
                plan_adapter(
                    located, model.base, ConversionOptions(), max_rank=lora_options(args, model.shape)["max_lora_rank"]
                )
        except SourceUnavailableError as error:
            findings.warn(error)
        except NemoserveError as error:
            findings.mistake(f"args.{key}: {error}")


def _check_adapter_dir(args: ModelArgs, folder: str, target: Target, findings: Findings) -> None:
    try:
        claims = list_sources({}, folder)
    except NemoserveError as error:
        _report_unread("adapter_dir", folder, error, target, findings)
        return
    if "://" not in folder and not Path(folder).expanduser().is_dir():
        if target.for_cluster:
            findings.skip(f"args.adapter_dir: {folder} is not on this machine.")
        else:
            findings.warn(f"the adapter_dir {folder} does not exist yet.")
    for name, sources in sorted(claims.items()):
        if name in args.adapters:
            sources = [*sources, AdapterSource(args.adapters[name], None, configured=True)]
        if len(sources) > 1:
            findings.mistake(f"args.adapter_dir: {conflict_message(name, sources)}")


def _report_unread(key: str, location: str, error: NemoserveError, target: Target, findings: Findings) -> None:
    is_hub_id = "://" not in location and hub.parse_hub_path(location) is not None
    is_remote = "://" in location or is_hub_id
    problem = f"{error}{local_path_hint(location) if is_hub_id else ''}"
    if isinstance(error, SourceUnavailableError):
        findings.warn(problem)
    elif target.for_cluster and is_remote and isinstance(error, ConfigError):  # The cluster has its own credentials.
        findings.skip(f"args.{key}: this machine cannot read it. {problem}")
    else:
        findings.mistake(f"args.{key}: {problem}")
