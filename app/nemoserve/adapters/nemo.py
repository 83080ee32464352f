"""NeMo's LoRA adapters, split onto Hugging Face's modules by the base family's own table."""

import re
from collections import defaultdict
from typing import Any

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.lora import Lora, Pair, not_plain_lora, read_alpha
from nemoserve.checkpoint.architecture import Architecture, read_architecture, refuse_other_models
from nemoserve.checkpoint.prompts import read_prompt_format
from nemoserve.checkpoint.reader import OpenCheckpoint
from nemoserve.checkpoint.tokenizers.discovery import own_tokenizer, tokenizer_name
from nemoserve.checkpoint.training_config import TrainingConfig, count, flag, text
from nemoserve.checkpoint.weights.per_rank import RankLayout
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate, zeros
from nemoserve.conversion.hf_files import architecture_config
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.registry import FAMILIES, Family
from nemoserve.families.rules import Module, split_qkv
from nemoserve.storage import hub

_NEMO1_MODULES = {
    "kqv": "linear_qkv",  # Despite its name, in the usual order.
    "dense_attention": "linear_proj",
    "hto4h": "linear_fc1",
    "4htoh": "linear_fc2",
}
_NAME = re.compile(
    r"decoder\.layers\.(?P<layer>\d+)\.(?P<block>self_attention|mlp)\."
    rf"(?:adapter_layer\.lora_(?:unfused_)?(?P<old>{'|'.join(_NEMO1_MODULES)})_adapter|(?P<new>linear_\w+)\.adapter)"
    r"(?:\.(?:adapter_)?(?P<part>q|k|v|gate|up)(?:_adapter)?)?\.linear_(?P<side>in|out)\.weight"
)
_PARTS = {"q": 0, "k": 1, "v": 2, "gate": 0, "up": 1}  # Which of a fused module's targets an unfused adapter is for.
_WRONG_BASE = "Use the base that it was trained on."


def read_nemo_lora(container: OpenCheckpoint, settings: TrainingConfig, base: AdapterBase) -> Lora:
    refuse_other_models(settings)
    rank, alpha = _rank_and_alpha(container.name, settings)
    model = read_architecture(settings)
    family = _check_architecture(model, base)
    tp, pp = (settings.get(count, f"{kind}_model_parallel_size", default=1) for kind in ("tensor", "pipeline"))
    # Half the stages would pass for an adapter on half the layers, so the recorded sizes have to be met.
    inventory = container.weights(RankLayout(model.layers, model.gated, recorded=(tp, pp)))
    _check_tokenizer(container, settings, base)

    pairs: dict[str, Pair] = {}
    stored: list[Pair] = []
    sources: dict[str, list[str]] = defaultdict(list)
    for (layer, module), parts in _by_module(inventory.tensors, family).items():
        stored += parts.values()
        targets = [target.format(n=layer) for target in module.targets]
        for target, pair in _split(module, parts, model, rank, tp if settings.dialect == "NeMo 2" else None).items():
            pairs[targets[target]] = pair
        for tensor in (tensor for pair in parts.values() for tensor in pair):
            sources[tensor.key] += [target for target in targets if target in pairs]

    # vLLM has one rank and one scale for a whole adapter.
    widest = max((pair.a.shape[0] for pair in pairs.values()), default=rank)
    pairs = {module: _widened(pair, widest) for module, pair in pairs.items()}
    config = _peft_config(widest, alpha * widest / rank, sorted(pairs), base)
    prompt = read_prompt_format(settings, spell_bos=False)
    return Lora(settings.dialect, widest, alpha / rank, pairs, config, prompt, dict(sources), inventory.dropped, stored)


def _rank_and_alpha(name: str, settings: TrainingConfig) -> tuple[int, float]:
    if settings.dialect == "NeMo 1":
        scheme = settings.get(text, "peft.peft_scheme", default="none")
    else:
        scheme = settings.get(text, "model_transform", "peft", default="none").rsplit(".", 1)[-1]
    if scheme.lower() == "none":
        raise UnsupportedError(f"{name} is a whole model, not an adapter. Give it as a checkpoint of its own.")
    if scheme.lower() not in ("lora", "canonicallora"):
        raise not_plain_lora({"ptuning": "P-tuning (ptuning)", "ia3": "IA3 (ia3)"}.get(scheme, scheme))
    if settings.get(flag, "peft.lora_tuning.weight_tying", default=False):
        raise not_plain_lora("weight_tying")
    rank = settings.require(count, "peft.lora_tuning.adapter_dim", "model_transform.dim", "peft.dim")
    return rank, settings.get(
        read_alpha, "peft.lora_tuning.alpha", "model_transform.alpha", "peft.alpha", default=float(rank)
    )


def _check_architecture(model: Architecture, base: AdapterBase) -> Family:
    if not (family := FAMILIES.get(base.config.get("model_type", ""))):
        raise UnsupportedError(f"A NeMo adapter does not fit a {base.config.get('model_type')} model. {_WRONG_BASE}")
    differences = [f"the adapter's has {trait}" for trait in family.cannot_express(model)]
    if differences := differences or base.differences({"is_causal": True} | architecture_config(model, family)):
        raise UnsupportedError(
            f"The adapter was trained on another architecture: {'; '.join(differences)}. {_WRONG_BASE}"
        )
    return family


def _check_tokenizer(container: OpenCheckpoint, settings: TrainingConfig, base: AdapterBase) -> None:
    if own := own_tokenizer(container, settings):
        if token := next((token for token, index in own.ids.items() if base.tokenizer.ids.get(token) != index), None):
            raise UnsupportedError(
                f"The adapter was trained with another tokenizer: {token!r} is {own.ids[token]} in the adapter's and "
                f"{base.tokenizer.ids.get(token, 'absent')} in the base's. {_WRONG_BASE}"
            )
        return
    names = tokenizer_name(settings), base.tokenizer_name or ""
    # Paths on training machines say nothing, but two Hub ids do.
    if names[0] != names[1] and all(map(hub.parse_hub_path, names)):
        raise UnsupportedError(
            f"The adapter was trained with the tokenizer {names[0]}, the base with {names[1]}. {_WRONG_BASE}"
        )


def _by_module(tensors: dict[str, LazyTensor], family: Family) -> dict[tuple[int, Module], dict[str | None, Pair]]:
    """Each adapted module's pairs: one under None if it is fused, else one for each part."""
    modules = {module.source: module for module in family.modules}
    sides: dict[tuple[int, Module, str | None], dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        match = _NAME.fullmatch(name)
        source = match and f"decoder.layers.{{n}}.{match['block']}.{match['new'] or _NEMO1_MODULES[match['old']]}"
        module = modules.get(source or "")
        if not match or not module or _PARTS.get(match["part"], 0) >= len(module.targets):
            raise UnsupportedError(
                f"No rule claims {tensor.key}: it is not plain LoRA on an attention or MLP layer of a {family.name} "
                "model. Merge the adapter into its base with NeMo."
            )
        sides[int(match["layer"]), module, match["part"]][match["side"]] = tensor
    found: dict[tuple[int, Module], dict[str | None, Pair]] = defaultdict(dict)
    for (layer, module, part), pair in sides.items():
        if len(pair) < 2:
            raise CheckpointError(f"{next(iter(pair.values())).key} lacks its other matrix. Copy the adapter again.")
        found[layer, module][part] = Pair(pair["in"], pair["out"])
    return found


def _split(
    module: Module, parts: dict[str | None, Pair], model: Architecture, rank: int, uninterleaved_tp: int | None
) -> dict[int, Pair]:
    """The pair of each of the module's targets, by position."""
    rows, columns = module.shape(model)
    widths = [piece.shape[0] for piece in module.split(zeros("float32", (rows, 1)), model)]
    for part, (a, b) in parts.items():
        expected = (rank, columns), (rows if part is None else widths[_PARTS[part]], rank)
        if (a.shape, b.shape) != expected or (part is None and len(parts) > 1):
            raise UnsupportedError(
                f"{a.key} and its partner have the shapes {list(a.shape)} and {list(b.shape)}, but its config "
                f"calls for {list(expected[0])} and {list(expected[1])}. Check that all its files come from one save."
            )
    unfused = {_PARTS[part]: pair for part, pair in parts.items() if part}
    # With one KV group to a rank there is nothing to interleave.
    if unfused and not (module.split is split_qkv and uninterleaved_tp not in (None, model.kv_groups)):
        return unfused
    a, b = parts.get(None) or _as_nemo2_adds_them(unfused, widths, rank, uninterleaved_tp or 1)
    return {index: Pair(a, piece) for index, piece in enumerate(module.split(b, model))}


def _as_nemo2_adds_them(parts: dict[int, Pair], widths: list[int], rank: int, tp: int) -> Pair:
    """NeMo 2 adds each rank's [q; k; v] to fused rows that are in group order, so `adapter_q` feeds K and V too.

    What it computed is one fused adapter, with the As stacked and the Bs on the diagonal.
    """
    order = sorted(parts)
    dtype = parts[order[0]].b.dtype
    bands = []
    for shard in range(tp):
        for index, width in enumerate(width // tp for width in widths):
            cells = [
                parts[index].b.rows(shard * width, (shard + 1) * width)
                if column == index
                else zeros(dtype, (width, rank))
                for column in order
            ]
            bands.append(concatenate(cells, axis=1))
    return Pair(concatenate([parts[index].a for index in order]), concatenate(bands))


def _widened(pair: Pair, rank: int) -> Pair:
    a, b = pair
    if not (missing := rank - a.shape[0]):
        return pair
    return Pair(
        concatenate([a, zeros(a.dtype, (missing, a.shape[1]))]),
        concatenate([b, zeros(b.dtype, (b.shape[0], missing))], axis=1),
    )


def _peft_config(rank: int, alpha: float, modules: list[str], base: AdapterBase) -> dict[str, Any]:
    kinds = sorted({module.rsplit(".", 1)[-1] for module in modules})
    on_every_layer = modules == sorted(module for module in base.modules if module.rsplit(".", 1)[-1] in kinds)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "bias": "none",
        "target_modules": kinds if on_every_layer else modules,
    }
