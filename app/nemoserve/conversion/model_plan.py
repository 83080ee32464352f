"""Decide everything about a conversion without reading a weight. What can be refused is refused here."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemoserve.checkpoint.architecture import Architecture, read_architecture, refuse_other_models
from nemoserve.checkpoint.prompts import PromptFormat, read_prompt_format
from nemoserve.checkpoint.reader import OpenCheckpoint, adapter_error, config_text, open_checkpoint
from nemoserve.checkpoint.retrieval import PAIR_TEMPLATE, Retrieval
from nemoserve.checkpoint.source import CheckpointSource, store_of
from nemoserve.checkpoint.tokenizers.discovery import find_tokenizer, tokenizer_files
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig, count
from nemoserve.checkpoint.weights.per_rank import RankLayout
from nemoserve.conversion import hf_files
from nemoserve.conversion.mapping import embedding_rows, map_weights
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.shards import INDEX_FILE, Shard, index_document, lay_out
from nemoserve.errors import CheckpointError, ConfigError, did_you_mean
from nemoserve.families.registry import Family, choose_family, named_family
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

if TYPE_CHECKING:
    from nemoserve.config import WeightStorage

_DTYPES = {
    "auto": None,
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}


@dataclass(frozen=True)
class ConversionOptions:
    """All that shapes the output besides the checkpoint."""

    dtype: str | None = None
    model_type: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    training_config: str | None = None  # The text itself.
    tokenizer: Tree | Blob | None = None
    tokenizer_location: str | None = None

    def record(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "model_type": self.model_type,
            "overrides": dict(sorted(self.overrides.items())),
            "training_config": self.training_config,
            "tokenizer_supplied": self.tokenizer is not None,
        }


def resolve_options(
    *,
    dtype: str | None = None,
    model_type: str | None = None,
    tokenizer: str | Path | None = None,
    training_config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ConversionOptions:
    """Check the options as a user gives them, and find the files that they name."""
    dtype = str(dtype or "auto").lower().removeprefix("torch.")
    if dtype not in _DTYPES:
        raise ConfigError(
            f"The dtype {dtype!r} is not auto, bfloat16, float16 or float32.{did_you_mean(dtype, _DTYPES)}"
        )
    text = None
    if training_config is not None:
        store, path = store_of(str(training_config))
        if not (blob := store.file(path)):
            raise store.missing(path)
        text = config_text(blob)
    return ConversionOptions(
        dtype=_DTYPES[dtype],
        model_type=named_family(model_type).name if model_type else None,
        overrides=dict(overrides or {}),
        training_config=text,
        **tokenizer_at(tokenizer),
    )


def tokenizer_at(location: str | Path | None) -> dict[str, Any]:
    return (
        {} if location is None else {"tokenizer": tokenizer_files(str(location)), "tokenizer_location": str(location)}
    )


def require_options_suit_hugging_face(
    located: CheckpointSource, options: ConversionOptions, storage: "WeightStorage" = "auto"
) -> None:
    """A Hugging Face model is not converted, so an option that only a conversion applies is refused."""
    assert not isinstance(located.content, Blob)

    def refusal(setting: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"{located.name} is a Hugging Face model, which is used as it is, so {setting} cannot apply. {remedy}"
        )

    if options.tokenizer is not None:
        raise refusal("`tokenizer`", "Leave it out, or put that tokenizer's files in a copy of the model's folder.")
    if options.overrides:
        raise refusal("`overrides`", "Leave it out. To change config.json, use `engine: {hf_overrides: {...}}`.")
    if options.training_config is not None:
        raise refusal("`training_config`", "Leave it out: the model's config.json is what counts.")
    if storage == "memory" and "://" in located.name:
        raise refusal("`weight_storage: memory`", "Leave it out to have the model copied into the cache.")
    if options.model_type is not None:
        config = located.content["config.json"]
        with reporting_damage(config.name):
            recorded = config.json().get("model_type")
        if recorded != options.model_type:
            raise refusal(f"`model_type: {options.model_type}`", f"Leave it out: its config.json says {recorded!r}.")


@dataclass(frozen=True)
class ModelPlan(ConversionPlan):
    options: ConversionOptions
    settings: TrainingConfig
    weight_format: str
    model: Architecture
    family: Family
    tokenizer: Tokenizer
    prompt: PromptFormat

    @property
    def dtype(self) -> str:
        """The embedding's. A few other tensors may be wider, to stay exact."""
        return self.weights.targets[0].dtype

    @property
    def task(self) -> str:
        return self.model.retrieval.task if self.model.retrieval else "generate"

    @property
    def shards(self) -> list[Shard]:
        return lay_out(self.weights.targets)

    @property
    def config(self) -> dict[str, Any]:
        return hf_files.model_config(self.model, self.family, self.tokenizer, self.dtype)

    @cached_property
    def hf_files(self) -> dict[str, bytes]:
        add_eos = self.model.retrieval is not None and self.model.retrieval.add_eos
        return {
            "config.json": hf_files.to_json(self.config),
            **hf_files.task_documents(self.model, self.tokenizer, self.prompt),
            **hf_files.tokenizer_documents(self.tokenizer, self.prompt, self.family, add_eos),
            INDEX_FILE: index_document(self.shards),
        }

    def provenance(self) -> dict[str, Any]:
        return {
            "family": self.family.name,
            "task": self.task,
            "source": {
                "dialect": self.settings.dialect,
                "weights": self.weight_format,
                "tokenizer": self.tokenizer.kind,
            },
            "options": self.options.record(),
            "choices": {name: asdict(choice) for name, choice in sorted(self.settings.choices.items())},
        }


def read_training_config(container: OpenCheckpoint, options: ConversionOptions) -> TrainingConfig:
    if options.training_config is None:
        return TrainingConfig(*container.training_config(), options.overrides)
    return TrainingConfig(options.training_config, "The training config given", options.overrides)


def plan_model(
    located: CheckpointSource, options: ConversionOptions, scratch: Path | None = None, *, for_listing: bool = False
) -> ModelPlan:
    container = open_checkpoint(located, scratch, for_listing=for_listing)
    settings = read_training_config(container, options)
    refuse_other_models(settings)
    model = read_architecture(settings)
    family = choose_family(model, settings, options.model_type)
    inventory = container.weights(RankLayout(model.layers, model.gated))
    if inventory.tensors and all("adapter" in name for name in inventory.tensors):
        raise adapter_error(container.name)
    tokenizer = find_tokenizer(container, settings, options.tokenizer)
    _check_vocabulary(tokenizer, embedding_rows(inventory), settings)
    prompt = _settle_prompt_format(settings, tokenizer, family, model.retrieval)
    settings.choose("trained in FP8", bool(settings.peek("fp8")[1]), "recorded")
    settings.refuse_unused_overrides()
    weights = map_weights(inventory, model, family, tokenizer.size, options.dtype)
    remote = any(blob.remote for blob in container.files.values())
    return ModelPlan(weights, remote, options, settings, inventory.format, model, family, tokenizer, prompt)


def _check_vocabulary(tokenizer: Tokenizer, rows: int, settings: TrainingConfig) -> None:
    multiple = settings.get(count, "make_vocab_size_divisible_by", default=128)
    # Megatron pads to that multiple for each rank, and published models round up a little further.
    most_padding = max(multiple * settings.get(count, "tensor_model_parallel_size", default=1), 1024, rows // 20)
    if not 0 <= rows - tokenizer.size <= most_padding:
        raise CheckpointError(
            f"The tokenizer has {tokenizer.size:,} tokens, but the embedding has {rows:,} rows, so the model was not "
            "trained with it or a shard is missing. Give the right one by `--tokenizer`."
        )
    settings.choose("vocabulary", tokenizer.size, f"the tokenizer's; {rows - tokenizer.size} padding rows are cut")


def _settle_prompt_format(
    settings: TrainingConfig, tokenizer: Tokenizer, family: Family, retrieval: Retrieval | None
) -> PromptFormat:
    recorded = read_prompt_format(settings)
    has_bos = "bos_token" in tokenizer.roles
    if recorded.add_bos and not has_bos:
        raise CheckpointError(
            "add_bos is true, but the tokenizer has no BOS token. Correct it with `--set add_bos=false`."
        )
    if recorded.add_bos is not None:
        add_bos, origin = recorded.add_bos, "the fine-tuning settings"
    elif tokenizer.adds_bos is not None and family.name != "nemotron":  # Trained without, whatever its tokenizer does.
        add_bos, origin = tokenizer.adds_bos and has_bos, "the tokenizer's habit"
    else:
        add_bos, origin = family.adds_bos and has_bos, "the family's habit"
    settings.choose("prompts start with BOS", add_bos, origin)
    if retrieval:  # Its tokenizer may bring a chat template, which it was not trained with.
        if retrieval.add_eos and "eos_token" not in tokenizer.roles:
            raise CheckpointError(
                "add_eos is true, but the tokenizer has no EOS. Correct it with `--set add_eos=false`."
            )
        return PromptFormat(PAIR_TEMPLATE if retrieval.task == "rerank" else None, add_bos)
    template = recorded.chat_template or tokenizer.chat_template
    origin = "the fine-tuning settings" if recorded.chat_template else "the tokenizer"
    settings.choose("chat template", template is not None, origin)
    return replace(recorded, chat_template=template, add_bos=add_bos)
