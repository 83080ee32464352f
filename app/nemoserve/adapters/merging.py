"""Plan a model with an adapter folded into its weights, as `convert --merge` writes it."""

from dataclasses import replace
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora
from nemoserve.adapters.planning import plan_adapter
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.mapping import LoraUpdate, TargetTensor, map_weights
from nemoserve.conversion.model_plan import ModelPlan
from nemoserve.conversion.options import ConversionOptions
from nemoserve.errors import UnsupportedError


def plan_merge(plan: ModelPlan, adapter: CheckpointSource, scratch: Path | None, *, check_values: bool) -> ModelPlan:
    """Add the adapter's update to each tensor that it has one for. The sums are made as the tensors are written."""
    # These two need NumPy, which `inspect` does without.
    from nemoserve.adapters.summing import with_updates
    from nemoserve.adapters.values import require_finite

    lora = plan_adapter(adapter, AdapterBase.from_plan(plan), ConversionOptions(), scratch, for_merging=True).adapter
    if not isinstance(lora, Lora):
        raise UnsupportedError("P-tuning changes no weight, so it cannot be merged. Serve it under `adapters`.")
    if check_values:
        require_finite(lora, "float32")
    mapped = plan.weights
    if lora.merge_only:
        inventory = with_updates(plan.inventory, lora.merge_only)
        mapped = map_weights(inventory, plan.model, plan.family, plan.tokenizer.size, plan.options.dtype)
    # Rounding the sum to 16 bits would lose much of a small update, so that is done only when asked for.
    merged_dtype = plan.options.dtype or "float32"
    weights = replace(
        mapped,
        targets=[_with_update(target, lora, merged_dtype) for target in mapped.targets],
        dropped=mapped.dropped | {f"adapter: {key}": reason for key, reason in lora.dropped.items()},
        claims=mapped.claims | {f"adapter: {key}": modules for key, modules in lora.sources.items()},
    )
    plan.training_config.choose("merged adapter", {"dialect": lora.dialect, "rank": lora.rank}, "given")
    return replace(plan, weights=weights, prompt=_merged_prompt_format(plan.prompt, lora.prompt))


def _with_update(target: TargetTensor, lora: Lora, dtype: str) -> TargetTensor:
    module = target.name.removesuffix(".weight")
    pair = lora.pairs.get(module)
    if pair is None:
        return target
    a, b = (pair.b.transposed(), pair.a.transposed()) if target.is_transposed else pair
    # The target's divisor applies to the sum, which is right only for an adapter that was trained before the division.
    scale = lora.scale if module in lora.divisors else lora.scale * target.divisor
    return replace(target, dtype=dtype, update=LoraUpdate(a, b, scale))


def _merged_prompt_format(of_model: PromptFormat, of_adapter: PromptFormat) -> PromptFormat:
    """The adapter's prompt format counts wherever it has one, since that is what was trained last."""
    add_bos = of_model.add_bos if of_adapter.add_bos is None else of_adapter.add_bos
    if not of_adapter.chat_template:
        return replace(of_model, add_bos=add_bos)
    bos = "{{- bos_token -}}" if of_adapter.add_bos else ""  # A model's template spells BOS, and an adapter's does not.
    return PromptFormat(bos + of_adapter.chat_template, add_bos, of_adapter.stops)
