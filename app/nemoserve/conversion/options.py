"""The options that a user can give to a conversion."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from nemoserve.checkpoint.reader import config_text
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.checkpoint.tokenizers.discovery import tokenizer_files
from nemoserve.conversion.images import read_image_processor
from nemoserve.conversion.manifest import RecordedOptions
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.families.registry import named_family
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.locations import store_of

if TYPE_CHECKING:
    from nemoserve.config import WeightStorage

_DTYPE_SPELLINGS = {
    "auto": None,
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}


@dataclass(frozen=True)
class ConversionOptions:
    """Everything besides the checkpoint that shapes the output. An option that is None is left to the checkpoint."""

    dtype: str | None = None
    model_type: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    training_config: str | None = None  # The text itself, not a path.
    tokenizer: Tree | Blob | None = None
    tokenizer_location: str | None = None
    harmless_settings: tuple[str, ...] = ()  # The keys of the training config that the user vouches for.
    image_processor: Mapping[str, str] | None = None  # The text of each of its files.
    # Whether unknown settings and classes get a note, and not a refusal. It is for what an earlier release converted.
    tolerate_unknown: bool = False
    require_finite: bool = False  # Whether weights with a NaN or an infinity are refused. It is set for a followed run.

    def record(self) -> RecordedOptions:
        """Return the options as the manifest stores them. They are also part of a conversion's key in the cache."""
        recorded: RecordedOptions = {
            "dtype": self.dtype,
            "model_type": self.model_type,
            "overrides": dict(sorted(self.overrides.items())),
            "training_config": self.training_config,
            "tokenizer_supplied": self.tokenizer is not None,
        }
        if self.harmless_settings:
            recorded["harmless_settings"] = sorted(set(self.harmless_settings))
        if self.image_processor:
            recorded["image_processor"] = dict(self.image_processor)
        return recorded

    def over(self, recorded: RecordedOptions) -> "ConversionOptions":
        """Return the options that a conversion recorded, save where these set one."""
        return replace(
            self,
            dtype=self.dtype or recorded["dtype"],
            model_type=self.model_type or recorded["model_type"],
            overrides={**recorded["overrides"], **self.overrides},
            training_config=self.training_config or recorded["training_config"],
            harmless_settings=(*recorded.get("harmless_settings", ()), *self.harmless_settings),
            image_processor=self.image_processor or recorded.get("image_processor"),
        )


class TokenizerOptions(TypedDict, total=False):
    """The fields of `ConversionOptions` that a tokenizer given by the user fills."""

    tokenizer: Tree | Blob
    tokenizer_location: str


def resolve_options(
    *,
    dtype: str | None = None,
    model_type: str | None = None,
    tokenizer: str | Path | None = None,
    training_config: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    harmless_settings: Iterable[str] = (),
    image_processor: str | Path | None = None,
) -> ConversionOptions:
    """Check the options as a user gives them, and find the files that they name."""
    if isinstance(harmless_settings, str):
        raise ConfigError(f"harmless_settings is a list of keys. Give [{harmless_settings!r}].")
    return ConversionOptions(
        dtype=_standard_dtype(dtype),
        training_config=None if training_config is None else _read_config_file(training_config),
        model_type=named_family(model_type).name if model_type else None,
        overrides=dict(overrides or {}),
        harmless_settings=tuple(harmless_settings),
        image_processor=None if image_processor is None else read_image_processor(str(image_processor)),
        **tokenizer_at(tokenizer),
    )


def tokenizer_at(location: str | Path | None) -> TokenizerOptions:
    """Find the files of the tokenizer that the user named, if any."""
    if location is None:
        return {}
    return {"tokenizer": tokenizer_files(str(location)), "tokenizer_location": str(location)}


def _standard_dtype(dtype: str | None) -> str | None:
    spelling = str(dtype or "auto").lower().removeprefix("torch.")
    if spelling not in _DTYPE_SPELLINGS:
        hint = did_you_mean(spelling, _DTYPE_SPELLINGS)
        raise ConfigError(f"The dtype {spelling!r} is not auto, bfloat16, float16 or float32.{hint}")
    return _DTYPE_SPELLINGS[spelling]


def _read_config_file(location: str | Path) -> str:
    store, path = store_of(str(location))
    file = store.file(path)
    if not file:
        raise store.missing(path)
    return config_text(file)


def require_mergeable(source: CheckpointSource, storage: "WeightStorage") -> None:
    """Refuse a model's `merge` where no converted weights are written that it could go into."""
    if source.hugging_face:
        raise ConfigError(
            f"{source.name} is a Hugging Face model, which is used as it is, so `merge` cannot apply. "
            "List the adapter under `adapters`, or give the checkpoint that it was trained on."
        )
    if storage == "memory":
        raise ConfigError("`merge` writes new weights, so it cannot go with `weight_storage: memory`. Leave one out.")


def require_options_suit_hugging_face(
    source: CheckpointSource, options: ConversionOptions, storage: "WeightStorage" = "auto"
) -> None:
    """Refuse the options that only a conversion applies, since a Hugging Face model is not converted."""
    assert not isinstance(source.content, Blob)

    def refusal(setting: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"{source.name} is a Hugging Face model, which is used as it is, so {setting} cannot apply. {remedy}"
        )

    if options.tokenizer is not None:
        raise refusal("`tokenizer`", "Leave it out, or put that tokenizer's files in a copy of the model's folder.")
    if options.overrides:
        raise refusal("`overrides`", "Leave it out. To change config.json, use `engine: {hf_overrides: {...}}`.")
    if options.harmless_settings:
        raise refusal("`harmless_settings`", "Leave it out: the model has no training config.")
    if options.image_processor is not None:
        raise refusal("`image_processor`", "Leave it out, or put its files in a copy of the model's folder.")
    if options.training_config is not None:
        raise refusal("`training_config`", "Leave it out: the model's config.json is what counts.")
    if storage == "memory" and "://" in source.name:
        raise refusal("`weight_storage: memory`", "Leave it out to have the model copied into the cache.")
    if options.model_type is not None:
        config = source.content["config.json"]
        with reporting_damage(config.name):
            recorded = config.json().get("model_type")
        if recorded != options.model_type:
            raise refusal(f"`model_type: {options.model_type}`", f"Leave it out: its config.json says {recorded!r}.")
