"""Account for every key of a model's training config, so that no setting that changes the model is lost unnoticed."""

import reprlib
import shlex
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

from nemoserve.checkpoint.dialects.megatron_bridge import INTERLEAVES_QKV
from nemoserve.checkpoint.dialects.stack import MEGATRON_CORE_SETTINGS
from nemoserve.checkpoint.known_settings.lists import KnownSettings
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import ConfigError, UnknownSettingsError, UnsupportedError, did_you_mean

# Overrides that a conversion may not look up, and takes all the same, since earlier releases asked for them.
_ALWAYS_OVERRIDABLE = frozenset(
    """
    apply_residual_connection_post_layernorm attn_logit_softcapping final_logit_softcapping is_hybrid_model
    mrope_section mtp_num_layers query_pre_attn_scalar rotary_scaling_factor
    """.split()
) | {INTERLEAVES_QKV}


class Fate(StrEnum):
    """What became of a key."""

    USED = "used"
    HARMLESS = "harmless"  # It is known not to change this model's forward pass.
    DEFAULT = "default"  # It is null, or has a value at which it changes nothing.
    VOUCHED_FOR = "vouched for"
    NEVER_READ = "never read"  # The stack's config is free-form, and training passed over this key.
    UNKNOWN = "unknown"
    INEXPRESSIBLE = "inexpressible"  # It is known to change the model, in a way that no family can express.


class Entry(NamedTuple):
    """One key of the model's config, in the account."""

    fate: Fate
    value: object
    reason: str = ""  # Why it is harmless.


def account_for_settings(config: TrainingConfig, vouched_for: Collection[str]) -> dict[str, Entry]:
    """Say what became of each key. Call it once the model's settings have been read."""
    account = {}
    for key, value in _effective_settings(config).items():
        entry = _entry_for(key, value, config)
        if key in vouched_for and entry.fate in (Fate.NEVER_READ, Fate.UNKNOWN, Fate.INEXPRESSIBLE):
            entry = Entry(Fate.VOUCHED_FOR, value)
        account[key] = entry
    return account


def check_account(config: TrainingConfig, vouched_for: Collection[str], *, tolerate_unknown: bool) -> None:
    """Refuse all the keys that may have changed the model in one message, and note those that are merely odd."""
    account = account_for_settings(config, vouched_for)
    inexpressible = with_fate(account, Fate.INEXPRESSIBLE)
    unknown = with_fate(account, Fate.UNKNOWN)
    if inexpressible or (unknown and not tolerate_unknown):
        error_class = UnsupportedError if inexpressible else UnknownSettingsError
        raise error_class(_refusal(inexpressible, unknown))
    if unknown:
        config.note(
            f"nemoserve does not know whether these settings changed the model: {_listed(unknown)}. "
            "If they did not, vouch for them by `--harmless KEY` or `harmless_settings`."
        )
    if never_read := with_fate(account, Fate.NEVER_READ):
        config.note(f"{config.dialect} does not read these settings, so they are left out: {_listed(never_read)}.")
    if needless := sorted(set(vouched_for) - with_fate(account, Fate.VOUCHED_FOR).keys()):
        config.note(f"Vouching for {', '.join(needless)} has no effect: the config has no such key in doubt.")


def with_fate(account: Mapping[str, Entry], fate: Fate) -> dict[str, str]:
    """Pick the keys that had one fate, each with its value as a short text."""
    return {key: reprlib.repr(entry.value) for key, entry in sorted(account.items()) if entry.fate is fate}


def refuse_unused_overrides(config: TrainingConfig, besides: Collection[str] = ()) -> None:
    """Refuse an override that names no setting of the model, since it is most likely misspelt."""
    meaningful = config.keys_looked_up | config.stack.known_settings.neutral.keys()
    recorded = _recorded_settings(config)
    # Unsetting a recorded key is one way to say that training did not go by it.
    unset = {key for key, value in config.overrides.items() if value is None and key in recorded}
    unused = config.overrides.keys() - meaningful - unset - _ALWAYS_OVERRIDABLE - set(besides)
    if unused:
        key = min(unused)
        hint = did_you_mean(key, meaningful) or " `nemoserve inspect` lists the settings that are used."
        raise ConfigError(f"The override {key!r} names no setting that this conversion uses.{hint}")


def _recorded_settings(config: TrainingConfig) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, value in config.model_settings.items():
        if key == config.stack.core_section and isinstance(value, dict):
            settings |= {f"{key}.{inner_key}": inner_value for inner_key, inner_value in value.items()}
        else:
            settings[str(key)] = value
    return settings


def _effective_settings(config: TrainingConfig) -> dict[str, object]:
    recorded = _recorded_settings(config)
    accountable = recorded.keys() | config.stack.known_settings.neutral.keys()
    return recorded | {key: value for key, value in config.overrides.items() if key in accountable}


def _entry_for(key: str, value: object, config: TrainingConfig) -> Entry:
    if value is None:
        return Entry(Fate.DEFAULT, value)
    if key in config.passed_over:
        return Entry(Fate.HARMLESS, value, config.passed_over[key])
    if key in config.keys_looked_up and key not in config.stack.known_settings.harmless:
        return Entry(Fate.USED, value)
    section, _, inner_key = key.partition(".")
    if section == config.stack.core_section:
        return _entry_by_lists(inner_key, value, MEGATRON_CORE_SETTINGS, otherwise=Fate.UNKNOWN)
    unlisted_fate = Fate.NEVER_READ if config.stack.is_free_form else Fate.UNKNOWN
    return _entry_by_lists(key, value, config.stack.known_settings, otherwise=unlisted_fate)


def _entry_by_lists(key: str, value: object, known: KnownSettings, otherwise: Fate) -> Entry:
    if key in known.harmless:
        return Entry(Fate.HARMLESS, value, known.harmless[key])
    if key not in known.neutral:
        return Entry(otherwise, value)
    comparable = value.get("_target_", value) if isinstance(value, dict) else value
    return Entry(Fate.DEFAULT if comparable in known.neutral[key] else Fate.INEXPRESSIBLE, value)


def _refusal(inexpressible: Mapping[str, str], unknown: Mapping[str, str]) -> str:
    sentences = []
    if inexpressible:
        sentences.append(
            f"The model was trained with {_listed(inexpressible)}, which no supported family can express, "
            "so its answers would change."
        )
    if unknown:
        sentences.append(
            f"The training config has settings that nemoserve does not know, and that may have changed the model: "
            f"{_listed(unknown)}."
        )
    flags = " ".join(f"--harmless {shlex.quote(key)}" for key in [*inexpressible, *unknown])
    sentences.append(
        f"If you know that the forward pass is the same without them, say so with `{flags}`, or list the keys under "
        "`harmless_settings`. If the record is wrong, correct it with `--set KEY=VALUE` or `overrides`."
    )
    return " ".join(sentences)


def _listed(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
