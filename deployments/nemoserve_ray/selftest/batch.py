"""The check of a batch."""

import json
import subprocess
import sys
from pathlib import Path

import ray

from nemoserve.json_types import JsonObject
from nemoserve_ray.selftest import batch_process
from nemoserve_ray.selftest.batch_process import INPUT, MODEL, OUTPUT
from nemoserve_ray.selftest.client import COMPLETIONS
from nemoserve_ray.selftest.judge import judge_tokens
from nemoserve_ray.selftest.specimen import ADAPTER, ANSWER_TOKENS, Specimen
from nemoserve_ray.selftest.steps import ANSWER_LIMIT_S, START_LIMIT_S, CheckFailedError

_LIMIT_S = START_LIMIT_S + ANSWER_LIMIT_S


def check_batch(specimen: Specimen, args: JsonObject, folder: Path) -> str:
    references = {MODEL: specimen.base}
    if args["adapters"]:
        references[f"{MODEL}:{ADAPTER}"] = specimen.adapted
    cases = [(model, prompt) for prompt in specimen.prompts for model in references]
    lines = [_line(number, model, prompt) for number, (model, prompt) in enumerate(cases)]
    (folder / INPUT).write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    _run(args, folder)

    records = [json.loads(line) for line in (folder / OUTPUT).read_text().splitlines()]
    if [record["custom_id"] for record in records] != [str(number) for number in range(len(cases))]:
        raise CheckFailedError(f"The output does not have one record for each of the {len(cases)} lines, in order.")
    for (model, prompt), record in zip(cases, records, strict=True):
        if record["error"]:
            raise CheckFailedError(f"A line for {model} was refused: {record['error']}")
        judge_tokens(references[model], prompt, record["response"]["body"]["choices"][0]["text"], ANSWER_TOKENS)
    return f"{len(cases)} lines, on an engine of its own"


def _line(number: int, model: str, prompt: str) -> JsonObject:
    body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": ANSWER_TOKENS}
    return {"custom_id": str(number), "method": "POST", "url": COMPLETIONS, "body": body}


def _run(args: JsonObject, folder: Path) -> None:
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-P", "-m", batch_process.__name__, str(folder), address, json.dumps(args)]
    try:
        subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True, timeout=_LIMIT_S)
    except subprocess.CalledProcessError as error:
        raise CheckFailedError(f"The batch failed. It printed:\n{_printed(error.output)}") from None
    except subprocess.TimeoutExpired as error:
        raise CheckFailedError(f"The batch took over {_LIMIT_S} s. It printed:\n{_printed(error.output)}") from None


def _printed(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace").strip()
