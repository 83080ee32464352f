"""Read an adapter that NeMo or Megatron-Bridge trained, and check that it was trained on the given base."""

from collections import defaultdict
from collections.abc import Sequence

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora, Pair, WeightUpdate, not_plain_lora, read_alpha
from nemoserve.adapters.nemo_modules import AdaptedModule, group_by_module
from nemoserve.adapters.nemo_tensors import pad_to_rank, split_module, weight_update
from nemoserve.adapters.p_tuning import read_p_tuning
from nemoserve.adapters.virtual_tokens import VirtualTokens
from nemoserve.checkpoint.prompts import read_prompt_format
from nemoserve.checkpoint.reader import OpenCheckpoint
from nemoserve.checkpoint.setting_types import count, flag
from nemoserve.checkpoint.tokenizers.discovery import own_tokenizer, tokenizer_name
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.conversion.model_plan import read_inventory
from nemoserve.errors import UnsupportedError
from nemoserve.families.detection import read_model
from nemoserve.families.family import Family
from nemoserve.families.registry import FAMILIES
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.layers import Part
from nemoserve.families.settings.unsupported import refuse_other_models
from nemoserve.json_types import JsonObject
from nemoserve.storage import hub

_SCHEME_NAMES = {"ia3": "IA3 (ia3)"}
# Keys of config.json in which the same model may differ, by its training length or by who wrote the file.
_NOT_COMPARED = ("original_max_position_embeddings", "num_nextn_predict_layers", "time_step_min")
_WRONG_BASE = "Use the base that it was trained on."


def read_nemo_adapter(
    checkpoint: OpenCheckpoint, config: TrainingConfig, base: AdapterBase, vouched_for: Sequence[str] = ()
) -> Lora | VirtualTokens:
    """Restate an adapter in Hugging Face's terms. Its training config repeats that of the model it was trained on."""
    refuse_other_models(config)
    scheme = _read_scheme(checkpoint.name, config)
    family = _family_of(base)
    # The base's settings were accounted for, and the adapter's are compared with those. Unknown ones get a note.
    model = read_model(config, family.name, (*base.harmless_settings, *vouched_for), tolerate_unknown=True)
    _check_architecture(model, family, base)

    tp_size = config.get(count, "tensor_model_parallel_size", default=1)
    pp_size = config.get(count, "pipeline_model_parallel_size", default=1)
    # Half the stages would pass for an adapter on half the layers, so the recorded sizes have to be met.
    inventory = read_inventory(checkpoint, config, model, min_ranks_and_stages=(tp_size, pp_size))
    _check_tokenizer(checkpoint, config, base)
    if scheme == "ptuning":
        return read_p_tuning(inventory, config, model)
    return _read_lora(inventory, config, model, base, is_dora=scheme == "dora")


def _read_lora(
    inventory: Inventory, config: TrainingConfig, model: Architecture, base: AdapterBase, *, is_dora: bool
) -> Lora:
    rank = config.require(count, "lora_rank")
    alpha = config.get(read_alpha, "lora_alpha", default=float(rank))
    tp_size = config.get(count, "tensor_model_parallel_size", default=1)
    pairs: dict[str, Pair] = {}
    merge_only: dict[str, WeightUpdate] = {}
    source_pairs: list[Pair] = []
    sources: dict[str, list[str]] = defaultdict(list)
    for module in group_by_module(inventory.tensors, _family_of(base), model):
        if is_dora != (module.magnitudes is not None):
            raise UnsupportedError(
                f"The adapter's config says that it is {'' if is_dora else 'not '}DoRA, but its tensors for "
                f"{module.rule.source} say otherwise. Check that all its files come from one save."
            )
        if is_dora or (module.is_among_experts and not _has_live_place(module, base, rank)):
            merge_only[module.rule.source.removesuffix(".weight")] = weight_update(module, model, rank, alpha, tp_size)
            adapted_targets = list(module.rule.targets)
        else:
            pairs |= split_module(module, model, config, rank, tp_size)
            adapted_targets = [target for target in module.rule.targets if target in pairs]
        if module.magnitudes:
            sources[module.magnitudes.key] += adapted_targets
        for pair in module.pairs.values():
            source_pairs.append(pair)
            sources[pair.a.key] += adapted_targets
            sources[pair.b.key] += adapted_targets

    # vLLM has one rank and one scale for a whole adapter.
    highest_rank = max((pair.a.shape[0] for pair in pairs.values()), default=rank)
    return Lora(
        dialect=config.dialect,
        rank=highest_rank,
        scale=alpha / rank,
        pairs={name: pad_to_rank(pair, highest_rank) for name, pair in pairs.items()},
        peft_config=_peft_config(highest_rank, alpha * highest_rank / rank, sorted(pairs), base),
        prompt=read_prompt_format(config, spell_bos=False),
        sources=dict(sources),
        dropped=inventory.dropped,
        source_pairs=source_pairs,
        divisors={module: divisor for module, divisor in base.divisors.items() if module in pairs},
        merge_only=merge_only,
    )


def _has_live_place(module: AdaptedModule, base: AdapterBase, rank: int) -> bool:
    """With `normalize_moe_lora` the experts have a rank and a scale of their own, and vLLM has one of each."""
    has_usual_rank = all(pair.a.shape[0] == rank for pair in module.pairs.values())
    return has_usual_rank and all(target in base.modules for target in module.rule.targets)


def _read_scheme(name: str, config: TrainingConfig) -> str:
    """Return the kind of adapter in lower case, if it is one that can be served or merged."""
    scheme = config.stack.adapter_scheme(config)
    if scheme.lower() == "none":
        raise UnsupportedError(f"{name} is a whole model, not an adapter. Give it as a checkpoint of its own.")
    if scheme.lower() not in ("lora", "canonicallora", "dora", "ptuning"):
        raise not_plain_lora(_SCHEME_NAMES.get(scheme, scheme))
    if config.get(flag, "lora_weight_tying", default=False):
        raise not_plain_lora("weight_tying")
    if config.get(flag, "peft.experts_shared_outer_loras", default=None):
        raise not_plain_lora("experts_shared_outer_loras")
    return scheme.lower()


def _family_of(base: AdapterBase) -> Family:
    model_type = base.config.get("model_type")
    if model_type not in FAMILIES:
        raise UnsupportedError(f"A NeMo adapter does not fit a {model_type} model. {_WRONG_BASE}")
    return FAMILIES[model_type]


def _check_architecture(model: Architecture, family: Family, base: AdapterBase) -> None:
    """Compare the model that the adapter records with the base, which is of the given family."""
    differences = [f"the adapter's has {trait}" for trait in family.cannot_express(model)]
    if not differences:
        config = {key: value for key, value in family.hf_config(model).items() if key not in _NOT_COMPARED}
        if not model.has(Part.MLP):  # A published config then has any size there.
            config.pop("intermediate_size", None)
        differences = base.differences({"is_causal": True} | config)
    if differences:
        raise UnsupportedError(
            f"The adapter was trained on another architecture: {'; '.join(differences)}. {_WRONG_BASE}"
        )


def _check_tokenizer(checkpoint: OpenCheckpoint, config: TrainingConfig, base: AdapterBase) -> None:
    """Compare the tokens if the adapter holds its tokenizer, and otherwise the names."""
    if tokenizer := own_tokenizer(checkpoint, config):
        _check_token_ids(tokenizer, base.tokenizer)
        return
    adapter_name = tokenizer_name(config)
    base_name = base.tokenizer_name or ""
    # Paths on training machines say nothing, but two Hub ids do.
    if adapter_name != base_name and all(hub.parse_hub_path(name) for name in (adapter_name, base_name)):
        raise UnsupportedError(
            f"The adapter was trained with the tokenizer {adapter_name}, the base with {base_name}. {_WRONG_BASE}"
        )


def _check_token_ids(adapter_tokenizer: Tokenizer, base_tokenizer: Tokenizer) -> None:
    differing = (
        token for token, token_id in adapter_tokenizer.ids.items() if base_tokenizer.ids.get(token) != token_id
    )
    if token := next(differing, None):
        raise UnsupportedError(
            f"The adapter was trained with another tokenizer: {token!r} is {adapter_tokenizer.ids[token]} in the "
            f"adapter's and {base_tokenizer.ids.get(token, 'absent')} in the base's. {_WRONG_BASE}"
        )


def _peft_config(rank: int, alpha: float, modules: list[str], base: AdapterBase) -> JsonObject:
    """Make `adapter_config.json`. It names kinds of module, such as `q_proj`, if all of those kinds are adapted."""
    kinds = sorted({_kind_of(module) for module in modules})
    all_of_those_kinds = sorted(module for module in base.modules if _kind_of(module) in kinds)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "bias": "none",
        "target_modules": kinds if modules == all_of_those_kinds else modules,
    }


def _kind_of(module: str) -> str:
    return module.rsplit(".", 1)[-1]
