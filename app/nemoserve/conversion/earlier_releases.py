"""Keep serving what the first release cached. It did not refuse a checkpoint for settings that it did not know."""

from dataclasses import replace
from pathlib import Path

from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.cache_layout import CacheLayout
from nemoserve.conversion.cache_names import plan_key, read_weights_digest
from nemoserve.conversion.manifest import read_manifest, tolerates_unknown
from nemoserve.conversion.model_plan import ModelPlan, plan_model
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.source_records import read_source_record, source_key
from nemoserve.errors import UnknownSettingsError


def plan_for_cache(
    layout: CacheLayout, source: CheckpointSource, options: ConversionOptions, *, for_listing: bool = False
) -> ModelPlan:
    """Plan a conversion. Unknown settings get only a note if the cache has served this checkpoint with them before.

    With `for_listing` no weights are read, so a cached model that differs from this one only in those counts too.
    """
    scratch = None if for_listing else layout.staging
    try:
        return plan_model(source, options, scratch, for_listing=for_listing)
    except UnknownSettingsError as refusal:
        # The search spares a new checkpoint a second plan, and any error that it would raise in this one's place.
        if not any(map(_was_not_vetted, layout.models.glob("*"))):
            raise
        plan = plan_model(source, replace(options, tolerate_unknown=True), scratch, for_listing=for_listing)
        if _has_record(layout, source, options) or _has_copy(layout, plan, compare_weights=not for_listing):
            return plan
        raise refusal from None


def _has_record(layout: CacheLayout, source: CheckpointSource, options: ConversionOptions) -> bool:
    keys = (source_key(source, options, "cache"), source_key(source, options, "memory"))
    names = (read_source_record(layout.sources / key).get("model") for key in keys)
    return any(name and _was_not_vetted(layout.models / name) for name in names)


def _has_copy(layout: CacheLayout, plan: ModelPlan, *, compare_weights: bool) -> bool:
    """A checkpoint that has been copied or mounted anew has no record, and is recognised by its content."""
    key = plan_key(plan)
    names = {folder.name for folder in layout.models.glob(f"{key}-*") if _was_not_vetted(folder)}
    if not names or not compare_weights:
        return bool(names)
    return f"{key}-{read_weights_digest(plan)}" in names


def _was_not_vetted(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and tolerates_unknown(manifest)
