"""Which kinds of adapter a model's engine can apply, and vLLM's options that follow from that."""

from dataclasses import replace

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora
from nemoserve.adapters.virtual_tokens import VirtualTokens
from nemoserve.checkpoint.dialects.nemo1 import NeMo1
from nemoserve.config import ModelArgs
from nemoserve.families.registry import FAMILIES
from nemoserve.json_types import JsonObject

EXPERTS = "experts"  # vLLM's name for the layer that holds them all.
_MODEL_TYPES_WITHOUT_LORA = ("falcon", "gpt2", "stablelm")


def as_served(base: AdapterBase, args: ModelArgs) -> AdapterBase:
    """Return the base with a reason for each kind of adapter that its engine will not take."""
    refusals = {Lora.kind: _why_no_lora(base), VirtualTokens.kind: _why_no_virtual_tokens(base, args)}
    base = replace(base, refusals={kind: reason for kind, reason in refusals.items() if reason})
    return base.with_experts() if args.adapt_experts else base


def adapter_options(base: AdapterBase, args: ModelArgs) -> JsonObject:
    """Return vLLM's options for the kinds of adapter that the base takes."""
    base = as_served(base, args)
    options: JsonObject = {}
    if VirtualTokens.kind not in base.refusals:
        options["enable_prompt_embeds"] = True
    if Lora.kind not in base.refusals:
        options["enable_lora"] = True
        # Without a list vLLM keeps room for LoRA on the embedding and on every expert. But it passes over a layer that
        # is not listed, and only for these families do we know that it names the layers as their files do.
        if base.config.get("model_type") in FAMILIES:
            kinds = {module.rsplit(".", 1)[-1] for module in base.modules}
            options["lora_target_modules"] = sorted(kinds | {EXPERTS} if args.adapt_experts else kinds)
    return options


def _why_no_lora(base: AdapterBase) -> str | None:
    model_type = base.config.get("model_type")
    if model_type not in _MODEL_TYPES_WITHOUT_LORA:
        return None
    own_class = "Serve the checkpoint with `model_type: megatron_gpt`, which does, or merge the adapter."
    return f"vLLM's {model_type} class takes no LoRA. {own_class if base.dialect else 'Merge the adapter.'}"


def _why_no_virtual_tokens(base: AdapterBase, args: ModelArgs) -> str | None:
    """Taking embeddings as input costs an engine a little in every step, so only NeMo 1's models do so unasked."""
    if not base.generates or args.device == "neuron":
        return "Virtual tokens can be served only with a model that generates text, on a GPU or a CPU."
    if args.engine.get("enable_prompt_embeds", base.dialect == NeMo1.name):
        return None
    return "To serve virtual tokens with this model, give it `engine: {enable_prompt_embeds: true}`."
