"""Plan the conversion of an adapter into a folder that PEFT and vLLM load."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from nemoserve.adapters import peft
from nemoserve.adapters.base import AdapterBase, is_transposed
from nemoserve.adapters.lora import Lora
from nemoserve.adapters.nemo import read_nemo_adapter
from nemoserve.adapters.virtual_tokens import TABLE_NAME, VirtualTokens
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import Provenance
from nemoserve.conversion.mapping import MappedWeights, TargetTensor
from nemoserve.conversion.model_plan import read_training_config
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.shards import Shard
from nemoserve.errors import ConfigError, UnsupportedError

_POSITIONS_NOTE = (
    "These virtual tokens take the place of the base's learned positions too. nemoserve serves them so, but PEFT would "
    "add the positions to them."
)
_PREFIX_RENAMINGS = (
    ("", "model."),  # The adapter was trained on the base without its head.
    ("model.", "backbone."),
    ("model.language_model.", "model."),
)


@dataclass(frozen=True)
class AdapterPlan(ConversionPlan):
    """The plan of an adapter's folder."""

    options: ConversionOptions
    adapter: Lora | VirtualTokens
    training_config: TrainingConfig | None  # PEFT records no training config.

    @property
    def notes(self) -> list[str]:
        notes = self.training_config.notes if self.training_config else []
        if isinstance(self.adapter, VirtualTokens) and self.adapter.includes_positions:
            return [*notes, _POSITIONS_NOTE]
        return notes

    @property
    def shards(self) -> list[Shard]:
        return [Shard(peft.WEIGHTS_FILE, self.weights.targets)]

    @cached_property
    def hf_files(self) -> dict[str, bytes]:
        prompt = {"format_version": PromptFormat.FORMAT_VERSION, **asdict(self.adapter.prompt)}
        return {peft.CONFIG_FILE: to_json(self.adapter.peft_config), peft.PROMPT_FILE: to_json(prompt)}

    def provenance(self) -> Provenance:
        return {
            "adapter": {"dialect": self.adapter.dialect, "rank": self.adapter.rank},
            "options": self.options.record(),
        }


def plan_adapter(
    source: CheckpointSource,
    base: AdapterBase,
    options: ConversionOptions,
    scratch: Path | None = None,
    max_rank: int | None = None,
    *,
    for_merging: bool = False,
) -> AdapterPlan:
    """Read a NeMo or PEFT adapter, and refuse it unless it fits `base`. The values of its matrices are not checked.

    `for_merging` promises that the plan itself will not be written, so the adapter need not be one that vLLM can apply.
    """
    checkpoint = open_checkpoint(source, scratch)
    if peft.CONFIG_FILE in checkpoint.files:
        if options.training_config is not None:
            raise ConfigError(f"{source.name} is a PEFT adapter, which takes no `training_config`. Leave it out.")
        training_config = None
        adapter = peft.read_peft(checkpoint.files, base_is_transposed=is_transposed(base.config))
        if isinstance(adapter, Lora):
            adapter = _with_module_names_of(base, adapter)
    else:
        overrides = {**base.overrides, **options.overrides}
        training_config = read_training_config(checkpoint, replace(options, overrides=overrides))
        adapter = read_nemo_adapter(checkpoint, training_config, base, options.harmless_settings)
    if isinstance(adapter, Lora) and not for_merging:
        adapter.require_no_merging()
    _require_servable(adapter, base, max_rank)
    return AdapterPlan(
        weights=MappedWeights(_target_tensors(adapter, options.dtype), adapter.dropped, claims=adapter.sources),
        remote=any(blob.remote for blob in checkpoint.files.values()),
        options=options,
        adapter=adapter,
        training_config=training_config,
    )


def _with_module_names_of(base: AdapterBase, lora: Lora) -> Lora:
    """PEFT names a module as transformers does in memory, which is not always how the base's files name it."""
    if all(module in base.modules for module in lora.pairs):
        return lora
    for in_memory, in_files in _PREFIX_RENAMINGS:
        renamed = {in_files + module.removeprefix(in_memory): pair for module, pair in lora.pairs.items()}
        if all(module in base.modules for module in renamed):
            return replace(lora, pairs=renamed)
    return lora


def _require_servable(adapter: Lora | VirtualTokens, base: AdapterBase, max_rank: int | None) -> None:
    adapter.check_against(base)
    if adapter.kind in base.refusals:
        raise UnsupportedError(base.refusals[adapter.kind])
    if max_rank is not None and adapter.rank > max_rank:
        raise UnsupportedError(
            f"The adapter has rank {adapter.rank}, above this model's limit of {max_rank}. "
            f"Set `engine: {{max_lora_rank: {adapter.rank}}}` for the model, or merge the adapter."
        )
    if adapter.prompt.add_bos and "bos_token" not in base.tokenizer.roles:
        raise UnsupportedError(
            "The adapter records add_bos, but the base has no BOS token. Use the base that it was trained on."
        )


def _target_tensors(adapter: Lora | VirtualTokens, dtype: str | None) -> list[TargetTensor]:
    """The adapter's matrices under the names that PEFT gives them."""
    if isinstance(adapter, VirtualTokens):
        return [TargetTensor(TABLE_NAME, adapter.table, dtype or adapter.table.dtype)]
    targets = []
    for module, pair in sorted(adapter.pairs.items()):
        for side, tensor, divisor in (("A", pair.a, 1.0), ("B", pair.b, adapter.divisors.get(module, 1.0))):
            name = f"{peft.TENSOR_PREFIX}{module}.lora_{side}.weight"
            exact_dtype = tensor.dtype if divisor == 1 else "float32"
            targets.append(TargetTensor(name, tensor, dtype or exact_dtype, divisor=divisor))
    return targets
