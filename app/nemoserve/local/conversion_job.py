"""The three things that `convert` and `verify` can be asked for: a model, an adapter, or the two merged."""

from dataclasses import dataclass, replace
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora
from nemoserve.adapters.planning import AdapterPlan, merged, plan_adapter
from nemoserve.checkpoint.source import CheckpointSource, locate
from nemoserve.conversion.model_plan import ConversionOptions, plan_model, require_options_suit_hugging_face
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import ConfigError
from nemoserve.storage.blobs import Blob


@dataclass(frozen=True)
class ConversionJob:
    source: CheckpointSource
    base: CheckpointSource | None = None
    merge: CheckpointSource | None = None

    @classmethod
    def of(cls, checkpoint: str | Path, base: str | Path | None, merge: str | Path | None) -> "ConversionJob":
        if base and merge:
            raise ConfigError("--base converts an adapter, and --merge converts a model. Give one of them.")
        return cls(
            locate(str(checkpoint)),
            locate(str(base), accept_hugging_face=True) if base else None,
            locate(str(merge)) if merge else None,
        )

    def plan(
        self, options: ConversionOptions, scratch: Path | None = None, *, for_listing: bool = False
    ) -> ConversionPlan:
        """`for_listing` promises that no weight will be read."""
        if self.base is not None:
            adapter = self._plan_adapter(self.base, options, scratch)
            if not for_listing:
                _require_finite(adapter.lora, options.dtype or "float32")
            return adapter
        plan = plan_model(self.source, options, scratch, for_listing=for_listing)
        if self.merge is None:
            return plan
        lora = plan_adapter(self.merge, AdapterBase.from_plan(plan), ConversionOptions(), scratch).lora
        _require_finite(lora, "float32")
        return merged(plan, lora)

    def _plan_adapter(self, located: CheckpointSource, options: ConversionOptions, scratch: Path | None) -> AdapterPlan:
        for_the_base = replace(options, training_config=None)
        if not located.hugging_face:  # The adapter repeats its base's config, so corrections apply to both.
            base = AdapterBase.from_plan(plan_model(located, for_the_base, scratch, for_listing=True))
            return plan_adapter(self.source, base, options, scratch)
        assert not isinstance(located.content, Blob)
        require_options_suit_hugging_face(located, replace(for_the_base, overrides={}))
        base = AdapterBase.from_files(located.name, located.content)
        adapter = plan_adapter(self.source, base, options, scratch)
        if adapter.settings:
            adapter.settings.refuse_unused_overrides(besides=base.overrides)
        else:  # Neither the base nor the adapter has a setting that could be corrected.
            require_options_suit_hugging_face(located, for_the_base)
        return adapter

    def refuse_if_changed(self) -> None:
        for located in filter(None, (self.source, self.merge)):
            located.refuse_if_changed()


def _require_finite(lora: Lora, dtype: str) -> None:
    from nemoserve.adapters.values import require_finite  # It needs NumPy, which `inspect` does without.

    require_finite(lora, dtype)
