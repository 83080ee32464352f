"""`nemoserve inspect`."""

import json
import math
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from typing import Any

from nemoserve.adapters.planning import AdapterPlan
from nemoserve.cli.common import conversion_flags, print_table, refuse_serve_config, size_text
from nemoserve.conversion.hf_files import generation_config
from nemoserve.conversion.model_plan import ModelPlan, resolve_options
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import NemoserveError
from nemoserve.local.conversion_job import ConversionJob


def run(arguments: Namespace) -> None:
    try:
        refuse_serve_config(arguments.checkpoint)
        options = resolve_options(**conversion_flags(arguments))
        job = ConversionJob.of(arguments.checkpoint, arguments.base, None)
        plan = job.plan(options, for_listing=True)
    except NemoserveError as error:
        if arguments.json:
            print(json.dumps({"checkpoint": arguments.checkpoint, "converts": False, "reason": str(error)}, indent=2))
        raise
    report = {"checkpoint": job.source.name, "converts": True}
    report |= _describe(plan) if isinstance(plan, ModelPlan) else _describe_adapter(plan)
    if arguments.json:
        print(json.dumps(report, indent=2))
    elif isinstance(plan, ModelPlan):
        _print(report)
    else:
        print_table([(key, json.dumps(value)) for key, value in report.items()])


def _describe_adapter(plan: ConversionPlan) -> dict[str, Any]:
    assert isinstance(plan, AdapterPlan)
    lora = plan.lora
    return {
        "adapter": lora.kind,
        "rank": lora.rank,
        "scale": lora.scale,
        "modules": dict(Counter(module.rsplit(".", 1)[-1] for module in lora.pairs)),
        "output_bytes": plan.weight_bytes,
        "own_chat_template": lora.prompt.chat_template is not None,
        "add_bos": lora.prompt.add_bos,
        "stop_strings": lora.prompt.stops,
    }


def _describe(plan: ModelPlan) -> dict[str, Any]:
    stops = generation_config(plan.tokenizer, plan.prompt)
    return {
        "family": plan.family.name,
        "task": plan.task,
        "dialect": plan.settings.dialect,
        "weights": plan.weight_format,
        "tokenizer": plan.tokenizer.kind,
        "parameters": sum(math.prod(target.shape) for target in plan.weights.targets),
        "dtype": plan.dtype,
        "output_bytes": plan.weight_bytes,
        "context_length": plan.model.context_length,
        "trained_in_fp8": plan.settings.choices["trained in FP8"].value,
        "stop_ids": stops.get("eos_token_id"),
        "stop_strings": stops.get("stop_strings", []),
        "dropped": dict(Counter(plan.weights.dropped.values())),
        "choices": {name: asdict(choice) for name, choice in plan.settings.choices.items()},
        "config": plan.config,
    }


def _print(report: dict[str, Any]) -> None:
    fp8 = "yes, but the weights are stored in 16 bits or more, and its scales are not used"
    print_table(
        [
            ("checkpoint", report["checkpoint"]),
            ("converts", f"yes, to {report['config']['architectures'][0]} ({size_text(report['output_bytes'])})"),
            ("family", report["family"]),
            ("task", report["task"]),
            ("format", f"{report['dialect']}, {report['weights']}, {report['tokenizer']} tokenizer"),
            ("parameters", f"{report['parameters']:,} in {report['dtype']}"),
            ("context", f"{report['context_length']} (if that is only the training length: --set seq_length=N)"),
            ("FP8 training", fp8 if report["trained_in_fp8"] else "no"),
            ("stops", f"ids {report['stop_ids']}, strings {json.dumps(report['stop_strings'])}"),
            ("left out", "; ".join(f"{why} ({count})" for why, count in report["dropped"].items()) or "nothing"),
        ]
    )
    print("\nSettings, and where each came from. Correct one with --set KEY=VALUE.")
    choices = sorted(report["choices"].items(), key=lambda item: (" " not in item[0], item[0]))
    print_table([(name, json.dumps(choice["value"])[:48], choice["origin"]) for name, choice in choices], indent="  ")
