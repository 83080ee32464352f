"""Decide everything about a model's conversion without reading a weight. What can be refused is refused here."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nemoserve.checkpoint.accounting import Entry, Fate, account_for_settings, refuse_unused_overrides, with_fate
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.reader import OpenCheckpoint, adapter_error, open_checkpoint
from nemoserve.checkpoint.setting_types import count
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.checkpoint.tokenizers.discovery import find_tokenizer
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.per_rank import RankLayout
from nemoserve.conversion.hf_files import model_config, task_files, to_json
from nemoserve.conversion.hf_tokenizer import hf_tokenizer_files
from nemoserve.conversion.images import choose_image_files
from nemoserve.conversion.manifest import Provenance, RecordedChoice
from nemoserve.conversion.mapping import embedding_rows, map_weights
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.prompt_format import choose_prompt_format
from nemoserve.conversion.shards import INDEX_FILE, Shard, shard_index, split_into_shards
from nemoserve.errors import CheckpointError
from nemoserve.families.detection import choose_family, read_model
from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.json_types import JsonObject

TRAINED_IN_FP8 = "trained in FP8"  # The name of that choice.

# Published models pad their embedding further than Megatron needs: by this many rows, or by one row in this many.
_USUAL_PADDING_ROWS = 1024
_ROWS_PER_PADDING_ROW = 20


@dataclass(frozen=True)
class ModelPlan(ConversionPlan):
    """The plan for converting a whole model, with all that was found out about it on the way."""

    options: ConversionOptions
    training_config: TrainingConfig
    inventory: Inventory
    model: Architecture
    family: Family
    tokenizer: Tokenizer
    prompt: PromptFormat
    image_files: dict[str, bytes] | None  # The image processor's files. None if the model has no vision tower.

    @property
    def dtype(self) -> str:
        """The dtype of the embedding, which counts as the model's. A few other tensors may be wider, to stay exact."""
        return self.weights.targets[0].dtype

    @property
    def task(self) -> str:
        return self.model.task

    @property
    def shards(self) -> list[Shard]:
        return split_into_shards(self.weights.targets)

    @property
    def config(self) -> JsonObject:
        """The content of `config.json`."""
        return model_config(self.model, self.family, self.tokenizer, self.dtype)

    @property
    def choices(self) -> dict[str, RecordedChoice]:
        """Each value that the conversion goes by and its origin, in the order in which they were chosen."""
        return {
            name: RecordedChoice(value=choice.value, origin=choice.origin)
            for name, choice in self.training_config.choices.items()
        }

    @property
    def account(self) -> dict[str, Entry]:
        """What became of each key of the model's training config."""
        return account_for_settings(self.training_config, self.options.harmless_settings)

    @property
    def notes(self) -> list[str]:
        return self.training_config.notes

    @cached_property
    def hf_files(self) -> dict[str, bytes]:
        return {
            "config.json": to_json(self.config),
            **task_files(self.model, self.tokenizer, self.prompt),
            **hf_tokenizer_files(self.tokenizer, self.prompt, self.family, add_eos=self.model.adds_eos),
            **(self.image_files or {}),
            INDEX_FILE: shard_index(self.shards),
        }

    def provenance(self) -> Provenance:
        provenance: Provenance = {
            "family": self.family.name,
            "task": self.task,
            "source": {
                "dialect": self.training_config.dialect,
                "weights": self.inventory.format,
                "tokenizer": self.tokenizer.kind,
            },
            "options": self.options.record(),
            "choices": dict(sorted(self.choices.items())),
            "vouched_for": with_fate(self.account, Fate.VOUCHED_FOR),
            "notes": self.notes,
        }
        if self.options.tolerate_unknown:
            provenance["tolerates_unknown"] = True
        if self.image_files is not None:
            provenance["takes_images"] = bool(self.image_files)
        if divisors := self.weights.divisors_by_module():
            provenance["divisors"] = divisors
        return provenance


def read_training_config(checkpoint: OpenCheckpoint, options: ConversionOptions) -> TrainingConfig:
    """Read the training config that the user gave, or else the checkpoint's own."""
    if options.training_config is not None:
        return TrainingConfig(options.training_config, "The training config given", options.overrides)
    text, file_name = checkpoint.training_config()
    return TrainingConfig(text, file_name, options.overrides)


def plan_model(
    source: CheckpointSource, options: ConversionOptions, scratch: Path | None = None, *, for_listing: bool = False
) -> ModelPlan:
    """Plan the conversion of a checkpoint. `for_listing` promises that the plan's weights will never be read."""
    checkpoint = open_checkpoint(source, scratch, for_listing=for_listing)
    config = read_training_config(checkpoint, options)
    model = read_model(config, options.model_type, options.harmless_settings, tolerate_unknown=options.tolerate_unknown)
    family = choose_family(model, config, options.model_type)

    inventory = read_inventory(checkpoint, config, model)
    if inventory.tensors and all("adapter" in name for name in inventory.tensors):
        raise adapter_error(checkpoint.name)

    tokenizer = find_tokenizer(checkpoint, config, options.tokenizer)
    rows = embedding_rows(inventory)
    for token in family.optional_tokens:
        if tokenizer.ids.get(token, 0) >= rows:
            tokenizer.remove_token(token)
    _check_vocabulary(tokenizer, rows, config)
    prompt = choose_prompt_format(config, tokenizer, family, model)
    config.choose(TRAINED_IN_FP8, bool(config.peek("fp8").value), "recorded")
    image_files = choose_image_files(family.hf_config(model), tokenizer, options.image_processor, config)
    refuse_unused_overrides(config)

    weights = map_weights(inventory, model, family, tokenizer.size, options.dtype)
    if options.require_finite:
        weights.targets = [replace(target, must_be_finite=True) for target in weights.targets]
    return ModelPlan(
        weights=weights,
        remote=any(file.remote for file in checkpoint.files.values()),
        options=options,
        training_config=config,
        inventory=inventory,
        model=model,
        family=family,
        tokenizer=tokenizer,
        prompt=prompt,
        image_files=image_files,
    )


def read_inventory(
    checkpoint: OpenCheckpoint,
    config: TrainingConfig,
    model: Architecture,
    min_ranks_and_stages: tuple[int, int] = (1, 1),
) -> Inventory:
    """List a checkpoint's tensors, and check that the stack which wrote its config could have written them."""
    ranks = config.peek("tensor_model_parallel_size").value or 1
    expert_ranks = config.peek("expert_model_parallel_size").value
    layout = RankLayout(
        model.stored_layers,
        model.mlp.gated,
        min_ranks_and_stages,
        has_expert_ranks=expert_ranks not in (None, 1),
        splits_experts_as_the_rest=config.peek("expert_tensor_parallel_size").value in (None, ranks),
    )
    inventory = checkpoint.weights(layout)
    if inventory.tensors and inventory.predates_megatron_core != config.stack.predates_megatron_core:
        found = "from before Megatron Core (pre-mcore)" if inventory.predates_megatron_core else "of Megatron Core"
        raise CheckpointError(
            f"The tensors have the names {found}, but by `mcore_gpt` the training config says otherwise, so it may be "
            "another model's. Give the right one by `--training-config`, or correct `mcore_gpt` with `--set`."
        )
    return inventory


def _check_vocabulary(tokenizer: Tokenizer, rows: int, config: TrainingConfig) -> None:
    """Refuse a tokenizer whose size differs from the embedding's by more than padding explains."""
    # Megatron pads the embedding so that each tensor-parallel rank has a multiple of this many rows.
    multiple = config.get(count, "make_vocab_size_divisible_by", default=128)
    ranks = config.get(count, "tensor_model_parallel_size", default=1)
    most_padding = max(multiple * ranks, _USUAL_PADDING_ROWS, rows // _ROWS_PER_PADDING_ROW)
    padding = rows - tokenizer.size
    if not 0 <= padding <= most_padding:
        raise CheckpointError(
            f"The tokenizer has {tokenizer.size:,} tokens, but the embedding has {rows:,} rows, so the model was not "
            "trained with it or a shard is missing. Give the right one by `--tokenizer`."
        )
    config.choose("vocabulary", tokenizer.size, f"the tokenizer's; {padding} padding rows are cut")
