"""Who a request comes from, and which models and adapters exist for them."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from nemoserve.keys import KeyRights
from nemoserve.protocol.calls import Tenant


@dataclass(frozen=True)
class Caller:
    name: str
    rights: KeyRights | None = None  # None unless the key is in the keys file. All others may use everything.
    has_own_cache: bool = False

    @cached_property
    def tenant(self) -> Tenant:
        return Tenant(self.name, self.has_own_cache, self.rights.min_priority if self.rights else None)

    @cached_property
    def sees_everything(self) -> bool:
        return self.rights is None or "*" in self.rights.models

    def may_use(self, model: str, adapter: str | None = None) -> bool:
        """The right to a model is none to its adapters, and the other way round."""
        return self.sees_everything or bool(self._usable.fullmatch(model if adapter is None else f"{model}:{adapter}"))

    def knows_of(self, model: str) -> bool:
        """Whether it may use the model, or might one of its adapters."""
        return self.sees_everything or bool(self._known.fullmatch(model))

    def lists(self, alias: str) -> bool:
        """No `*` counts here, since an alias that happens to match one could lead anywhere."""
        return self.rights is not None and alias in self.rights.models

    @cached_property
    def _usable(self) -> re.Pattern[str]:
        return _any_of(self.rights.models if self.rights else [])

    @cached_property
    def _known(self) -> re.Pattern[str]:
        return _any_of([pattern.partition(":")[0] for pattern in (self.rights.models if self.rights else [])])


# The brackets keep these apart from every name in a keys file.
ANONYMOUS = Caller("(anonymous)")
KEY_FROM_VARIABLE = Caller("(api-key)")
ADMIN_FROM_VARIABLE = Caller("(admin-key)")


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    """`fnmatch` makes expressions that take no longer than a scan, however many stars they have."""
    only_stars = [re.sub(r"([?\[])", r"[\1]", pattern) for pattern in patterns]
    return re.compile("|".join(map(fnmatch.translate, only_stars)) or "(?!)")
