"""Plan a model with an adapter folded into its weights, as `convert --merge` writes it."""

from dataclasses import replace

from nemoserve.adapters.lora import Lora
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.conversion.mapping import LoraUpdate, TargetTensor
from nemoserve.conversion.model_plan import ModelPlan


def plan_merge(plan: ModelPlan, lora: Lora) -> ModelPlan:
    """Add the adapter's update to each tensor that it has one for. The sums are made as the tensors are written."""
    # Rounding the sum to 16 bits would lose much of a small update, so that is done only when asked for.
    merged_dtype = plan.options.dtype or "float32"
    weights = replace(
        plan.weights,
        targets=[_with_update(target, lora, merged_dtype) for target in plan.weights.targets],
        dropped=plan.weights.dropped | {f"adapter: {key}": reason for key, reason in lora.dropped.items()},
        claims=plan.weights.claims | {f"adapter: {key}": modules for key, modules in lora.sources.items()},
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
