"""The three things that `convert` and `verify` can be asked for: a model, an adapter, or the two merged."""

from dataclasses import dataclass, replace
from pathlib import Path

from nemoserve.checkpoint.blobs import Blob
from nemoserve.checkpoint.locations import Located, locate
from nemoserve.conversion.adapters.base import Base
from nemoserve.conversion.adapters.planning import merged, plan_adapter
from nemoserve.conversion.planning import Options, make_plan
from nemoserve.conversion.product import Product
from nemoserve.errors import ConfigError


@dataclass(frozen=True)
class Job:
    source: Located
    base: Located | None = None
    merge: Located | None = None

    @classmethod
    def of(cls, checkpoint: str | Path, base: str | Path | None, merge: str | Path | None) -> "Job":
        if base and merge:
            raise ConfigError("--base converts an adapter, and --merge converts a model. Give one of them.")
        return cls(
            locate(str(checkpoint)),
            locate(str(base), accept_hugging_face=True) if base else None,
            locate(str(merge)) if merge else None,
        )

    def plan(self, options: Options, scratch: Path | None = None, *, for_listing: bool = False) -> Product:
        if self.base is not None:
            if self.base.hugging_face:
                assert not isinstance(self.base.content, Blob)
                base = Base.from_files(self.base.name, self.base.content)
            else:  # The adapter repeats its base's config, so corrections apply to both.
                base = Base.from_plan(
                    make_plan(self.base, replace(options, training_config=None), scratch, for_listing=True)
                )
            return plan_adapter(self.source, base, options, scratch)
        plan = make_plan(self.source, options, scratch, for_listing=for_listing)
        if self.merge is None:
            return plan
        return merged(plan, plan_adapter(self.merge, Base.from_plan(plan), Options(), scratch).lora)

    def refuse_if_changed(self) -> None:
        for located in filter(None, (self.source, self.merge)):
            located.refuse_if_changed()
