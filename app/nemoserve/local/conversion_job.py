"""The three things that `inspect`, `convert` and `verify` can be asked for: a model, an adapter, or the two merged."""

from dataclasses import dataclass, replace
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.merging import plan_merge
from nemoserve.adapters.planning import AdapterPlan, plan_adapter
from nemoserve.checkpoint.accounting import refuse_unused_overrides
from nemoserve.checkpoint.source import CheckpointSource, locate
from nemoserve.conversion.model_plan import plan_model
from nemoserve.conversion.options import ConversionOptions, require_options_suit_hugging_face
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import ConfigError
from nemoserve.storage.blobs import Blob


@dataclass(frozen=True)
class ConversionJob:
    """The inputs of one conversion. At most one of `base` and `merge` is set."""

    source: CheckpointSource
    base: CheckpointSource | None = None  # If it is set, `source` is an adapter of this model.
    merge: CheckpointSource | None = None  # An adapter to fold into `source`.

    @classmethod
    def from_locations(
        cls, checkpoint: str | Path | CheckpointSource, base: str | Path | None, merge: str | Path | None
    ) -> "ConversionJob":
        """Find the files at the locations that the user gave."""
        if base and merge:
            raise ConfigError("--base converts an adapter, and --merge converts a model. Give one of them.")
        return cls(
            source=checkpoint if isinstance(checkpoint, CheckpointSource) else locate(str(checkpoint)),
            base=locate(str(base), accept_hugging_face=True) if base else None,
            merge=locate(str(merge)) if merge else None,
        )

    def plan(
        self, options: ConversionOptions, scratch: Path | None = None, *, for_listing: bool = False
    ) -> ConversionPlan:
        """Decide what is to be written. `for_listing` promises that no weight will be read."""
        if self.base is not None:
            adapter_plan = _plan_adapter_of(self.base, self.source, options, scratch)
            if not for_listing:
                _require_finite(adapter_plan, options.dtype or "float32")
            return adapter_plan
        model_plan = plan_model(self.source, options, scratch, for_listing=for_listing)
        if self.merge is None:
            return model_plan
        return plan_merge(model_plan, self.merge, scratch, check_values=True)

    @property
    def weight_sources(self) -> list[CheckpointSource]:
        """The checkpoints whose weights are read."""
        return [self.source] if self.merge is None else [self.source, self.merge]

    def has_input_at(self, path: Path | str) -> bool:
        names = [source.name for source in (self.source, self.base, self.merge) if source is not None]
        return path in names or any(Path(name).resolve() == Path(path).resolve() for name in names)

    def refuse_if_changed(self) -> None:
        """Raise if a checkpoint whose weights were read has been written to since it was found."""
        for source in self.weight_sources:
            source.refuse_if_changed()


def _plan_adapter_of(
    base_source: CheckpointSource, adapter_source: CheckpointSource, options: ConversionOptions, scratch: Path | None
) -> AdapterPlan:
    base_options = replace(options, training_config=None)  # A training config that the user gives is the adapter's.
    if not base_source.hugging_face:
        # The adapter repeats its base's config, so corrections apply to both.
        base = AdapterBase.from_plan(plan_model(base_source, base_options, scratch, for_listing=True))
        return plan_adapter(adapter_source, base, options, scratch)

    # A Hugging Face base takes no corrections, but its adapter may.
    assert not isinstance(base_source.content, Blob)
    require_options_suit_hugging_face(base_source, replace(base_options, overrides={}, harmless_settings=()))
    base = AdapterBase.from_files(base_source.name, base_source.content)
    plan = plan_adapter(adapter_source, base, options, scratch)
    if plan.training_config:
        refuse_unused_overrides(plan.training_config, besides=base.overrides)
    else:  # Neither the base nor the adapter has a setting that could be corrected.
        require_options_suit_hugging_face(base_source, base_options)
    return plan


def _require_finite(plan: AdapterPlan, dtype: str) -> None:
    from nemoserve.adapters.values import require_finite  # It needs NumPy, which `inspect` does without.

    require_finite(plan.adapter, dtype)
