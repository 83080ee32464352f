"""`nemoserve inspect`: say what a checkpoint is and what it would convert to, without reading its weights."""

import json
import math
import textwrap
from argparse import Namespace
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass

from nemoserve.adapters.lora import Lora
from nemoserve.adapters.planning import AdapterPlan
from nemoserve.checkpoint.accounting import Entry
from nemoserve.cli.checkpoint_arguments import conversion_flags, refuse_serve_config
from nemoserve.cli.printing import print_table, print_warning, size_text
from nemoserve.conversion.hf_files import generation_config
from nemoserve.conversion.manifest import RecordedChoice
from nemoserve.conversion.model_plan import TRAINED_IN_FP8, ModelPlan
from nemoserve.conversion.options import resolve_options
from nemoserve.errors import NemoserveError
from nemoserve.json_types import JsonObject
from nemoserve.local.conversion_job import ConversionJob

_MAX_VALUE_WIDTH = 48
_LIST_WIDTH = 110


@dataclass(frozen=True)
class ModelReport:
    """What `inspect` says of a whole model. The fields are the keys that `--json` prints, in order."""

    checkpoint: str
    converts: bool
    family: str
    task: str
    dialect: str
    weights: str
    tokenizer: str
    parameters: int
    dtype: str
    output_bytes: int
    context_length: int
    trained_in_fp8: bool
    stop_ids: int | list[int] | None
    stop_strings: list[str]
    dropped: dict[str, int]  # For each reason, how many tensors are left out.
    choices: dict[str, RecordedChoice]
    config: JsonObject
    settings: dict[str, dict[str, str]]  # For each key of the model's config, its `fate` and perhaps a `reason`.
    notes: list[str]


@dataclass(frozen=True)
class AdapterReport:
    """What `inspect` says of an adapter. The fields are the keys that `--json` prints, in order."""

    checkpoint: str
    converts: bool
    adapter: str
    rank: int
    scale: float | None  # None for p-tuning.
    modules: dict[str, int]  # For each kind of module, such as `q_proj`, how many have an adapter.
    output_bytes: int
    own_chat_template: bool
    add_bos: bool | None
    stop_strings: tuple[str, ...]
    virtual_tokens: int


def run(arguments: Namespace) -> None:
    try:
        refuse_serve_config(arguments.checkpoint)
        options = resolve_options(**conversion_flags(arguments))
        job = ConversionJob.from_locations(arguments.checkpoint, arguments.base, None)
        plan = job.plan(options, for_listing=True)
    except NemoserveError as error:
        if arguments.json:
            print(json.dumps({"checkpoint": arguments.checkpoint, "converts": False, "reason": str(error)}, indent=2))
        raise

    report: ModelReport | AdapterReport
    if isinstance(plan, ModelPlan):
        report = _describe_model(job.source.name, plan)
    else:
        assert isinstance(plan, AdapterPlan)
        report = _describe_adapter(job.source.name, plan)

    if arguments.json:
        print(json.dumps(asdict(report), indent=2))
    elif isinstance(report, ModelReport):
        _print_summary(report)
        _print_choices(report.choices)
        _print_fates(report.settings)
    else:
        print_table([(key, json.dumps(value)) for key, value in asdict(report).items()])
    if not arguments.json:  # A model's report has them.
        for note in plan.notes:
            print_warning(note)


def _describe_model(checkpoint: str, plan: ModelPlan) -> ModelReport:
    generation = generation_config(plan.tokenizer, plan.prompt)
    choices = plan.choices
    return ModelReport(
        checkpoint=checkpoint,
        converts=True,
        family=plan.family.name,
        task=plan.task,
        dialect=plan.training_config.dialect,
        weights=plan.inventory.format,
        tokenizer=plan.tokenizer.kind,
        parameters=sum(math.prod(target.shape) for target in plan.weights.targets),
        dtype=plan.dtype,
        output_bytes=plan.weight_bytes,
        context_length=plan.model.positions.context_length,
        trained_in_fp8=bool(choices[TRAINED_IN_FP8]["value"]),
        stop_ids=generation.get("eos_token_id"),
        stop_strings=generation.get("stop_strings", []),
        dropped=dict(Counter(plan.weights.dropped.values())),
        choices=choices,
        config=plan.config,
        settings={key: _fate_of(entry) for key, entry in sorted(plan.account.items())},
        notes=plan.notes,
    )


def _fate_of(entry: Entry) -> dict[str, str]:
    return {"fate": entry.fate.value, "reason": entry.reason} if entry.reason else {"fate": entry.fate.value}


def _describe_adapter(checkpoint: str, plan: AdapterPlan) -> AdapterReport:
    adapter = plan.adapter
    module_kinds = [module.rsplit(".", 1)[-1] for module in adapter.pairs] if isinstance(adapter, Lora) else []
    return AdapterReport(
        checkpoint=checkpoint,
        converts=True,
        adapter=adapter.dialect,
        rank=adapter.rank,
        scale=adapter.scale if isinstance(adapter, Lora) else None,
        modules=dict(Counter(module_kinds)),
        output_bytes=plan.weight_bytes,
        own_chat_template=adapter.prompt.chat_template is not None,
        add_bos=adapter.prompt.add_bos,
        stop_strings=adapter.prompt.stops,
        virtual_tokens=0 if isinstance(adapter, Lora) else adapter.table.shape[0],
    )


def _print_summary(report: ModelReport) -> None:
    hf_class = report.config["architectures"][0]
    fp8 = "yes, but the weights are stored in 16 bits or more, and its scales are not used"
    left_out = "; ".join(f"{reason} ({tensors})" for reason, tensors in report.dropped.items())
    print_table(
        [
            ("checkpoint", report.checkpoint),
            ("converts", f"yes, to {hf_class} ({size_text(report.output_bytes)})"),
            ("family", report.family),
            ("task", report.task),
            ("format", f"{report.dialect}, {report.weights}, {report.tokenizer} tokenizer"),
            ("parameters", f"{report.parameters:,} in {report.dtype}"),
            ("context", f"{report.context_length} (if that is only the training length: --set seq_length=N)"),
            ("FP8 training", fp8 if report.trained_in_fp8 else "no"),
            ("stops", f"ids {report.stop_ids}, strings {json.dumps(report.stop_strings)}"),
            ("left out", left_out or "nothing"),
        ]
    )


def _print_choices(choices: dict[str, RecordedChoice]) -> None:
    # Conclusions such as "prompts start with BOS" have spaces in their names, and come before the config's keys.
    conclusions = sorted(name for name in choices if " " in name)
    keys = sorted(name for name in choices if " " not in name)
    rows = [
        (name, json.dumps(choices[name]["value"])[:_MAX_VALUE_WIDTH], choices[name]["origin"])
        for name in conclusions + keys
    ]
    print("\nSettings, and where each came from. Correct one with --set KEY=VALUE.")
    print_table(rows, indent="  ")


def _print_fates(settings: dict[str, dict[str, str]]) -> None:
    keys_by_fate = defaultdict(list)
    for key, entry in settings.items():
        keys_by_fate[": ".join(entry.values())].append(key)
    print("\nWhat became of each key of the training config.")
    for fate, keys in sorted(keys_by_fate.items(), reverse=True):
        print(f"  {fate}")
        print_table([(line,) for line in textwrap.wrap(" ".join(keys), _LIST_WIDTH)], indent="    ")
