"""The form in which a training stack presents the keys that are known but not read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# For each key, the values besides null at which it changes nothing.
NeutralValues = Mapping[str, tuple[object, ...]]


@dataclass(frozen=True)
class KnownSettings:
    """Keys that never change the model, and keys that leave it alone only at certain values."""

    harmless: Mapping[str, str] = field(default_factory=dict)  # For each key, the reason.
    neutral: NeutralValues = field(default_factory=dict)

    def extended(self, harmless_by_reason: Mapping[str, str], neutral: NeutralValues) -> "KnownSettings":
        """Lay a module's two lists over these. A key that is on both of them counts as neutral."""
        reasons = {key: reason for reason, keys in harmless_by_reason.items() for key in keys.split()}
        all_harmless = {**self.harmless, **reasons}
        still_neutral = {key: values for key, values in self.neutral.items() if key not in reasons}
        return KnownSettings(
            harmless={key: reason for key, reason in all_harmless.items() if key not in neutral},
            neutral={**still_neutral, **neutral},
        )
