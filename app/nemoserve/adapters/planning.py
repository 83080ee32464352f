"""Plan an adapter's folder, or a model with the adapter folded in."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nemoserve.adapters import peft
from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora
from nemoserve.adapters.nemo import read_nemo_lora
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.mapping import LoraUpdate, MappedWeights, TargetTensor
from nemoserve.conversion.model_plan import ConversionOptions, ModelPlan, read_training_config
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.shards import Shard
from nemoserve.errors import ConfigError, UnsupportedError


@dataclass(frozen=True)
class AdapterPlan(ConversionPlan):
    options: ConversionOptions
    lora: Lora
    settings: TrainingConfig | None  # PEFT records no training config.

    @property
    def shards(self) -> list[Shard]:
        return [Shard(peft.WEIGHTS_FILE, self.weights.targets)]

    @cached_property
    def hf_files(self) -> dict[str, bytes]:
        prompt = {"format_version": PromptFormat.FORMAT_VERSION, **asdict(self.lora.prompt)}
        return {peft.CONFIG_FILE: to_json(self.lora.peft_config), peft.PROMPT_FILE: to_json(prompt)}

    def provenance(self) -> dict[str, Any]:
        return {"adapter": {"dialect": self.lora.kind, "rank": self.lora.rank}, "options": self.options.record()}


def plan_adapter(
    located: CheckpointSource,
    base: AdapterBase,
    options: ConversionOptions,
    scratch: Path | None = None,
    max_rank: int | None = None,
) -> AdapterPlan:
    container = open_checkpoint(located, scratch)
    settings = None
    if peft.CONFIG_FILE in container.files:
        if options.training_config is not None:
            raise ConfigError(f"{located.name} is a PEFT adapter, which takes no `training_config`. Leave it out.")
        lora = peft.read_peft(container.files)
        if all(f"model.{module}" in base.modules for module in lora.pairs):  # Trained on the base without its head.
            lora = replace(lora, pairs={f"model.{module}": pair for module, pair in lora.pairs.items()})
    else:
        settings = read_training_config(container, replace(options, overrides={**base.overrides, **options.overrides}))
        lora = read_nemo_lora(container, settings, base)
    lora.check_against(base)
    if max_rank is not None and lora.rank > max_rank:
        raise UnsupportedError(
            f"The adapter has rank {lora.rank}, above this model's limit of {max_rank}. "
            f"Set `engine: {{max_lora_rank: {lora.rank}}}` for the model, or merge the adapter."
        )
    if lora.prompt.add_bos and "bos_token" not in base.tokenizer.roles:
        raise UnsupportedError(
            "The adapter records add_bos, but the base has no BOS token. Use the base that it was trained on."
        )
    targets = [
        TargetTensor(f"{peft.PREFIX}{module}.lora_{side}.weight", tensor, options.dtype or tensor.dtype)
        for module, pair in sorted(lora.pairs.items())
        for side, tensor in zip("AB", pair, strict=True)
    ]
    remote = any(blob.remote for blob in container.files.values())
    return AdapterPlan(MappedWeights(targets, lora.dropped, claims=lora.sources), remote, options, lora, settings)


def merged(plan: ModelPlan, lora: Lora) -> ModelPlan:
    def with_update(target: TargetTensor) -> TargetTensor:
        if not (pair := lora.pairs.get(target.name.removesuffix(".weight"))):
            return target
        # Rounding the sum to 16 bits would lose much of a small update, so that is done only when asked for.
        return replace(target, dtype=plan.options.dtype or "float32", update=LoraUpdate(*pair, lora.scale))

    weights = replace(
        plan.weights,
        targets=[with_update(target) for target in plan.weights.targets],
        dropped=plan.weights.dropped | {f"adapter: {key}": why for key, why in lora.dropped.items()},
        claims=plan.weights.claims | {f"adapter: {key}": modules for key, modules in lora.sources.items()},
    )
    add_bos = plan.prompt.add_bos if lora.prompt.add_bos is None else lora.prompt.add_bos
    prompt = replace(plan.prompt, add_bos=add_bos)
    if template := lora.prompt.chat_template:
        prompt = PromptFormat(
            ("{{- bos_token -}}" if lora.prompt.add_bos else "") + template, add_bos, lora.prompt.stops
        )
    plan.settings.choose("merged adapter", {"dialect": lora.kind, "rank": lora.rank}, "given")
    return replace(plan, weights=weights, prompt=prompt)
