"""From the rows' answers to the output tensors."""

from collections.abc import Sequence

import orjson

from nemoserve.protocol.sampling import Completion, Row
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor

_PADDING = b"0"  # What Export-Deploy's server fills short rows with.


def output_tensors(request: InferRequest, rows: Sequence[Row], answers: Sequence[Completion]) -> list[TritonTensor]:
    """NeMo's clients ask for every output, and take a reply that has only those that apply."""
    tables = {name: [[answer.text.encode()] for answer in answers] for name in ("outputs", "sentences")}
    if any(row.sampling.log_probs is not None for row in rows):
        tables["log_probs"] = [list(map(_cell, answer.top_log_probs)) for answer in answers]
    if any(row.sampling.prompt_log_probs is not None for row in rows):
        tables["prompt_log_probs"] = [list(map(_cell, answer.prompt_log_probs)) for answer in answers]
    return [_padded(name, tables[name]) for name in request.outputs or tables if name in tables]


def _cell(candidates: dict[str, float]) -> bytes:
    return orjson.dumps(dict(sorted(candidates.items(), key=lambda candidate: -candidate[1])))


def _padded(name: str, table: list[list[bytes]]) -> TritonTensor:
    width = max(1, *map(len, table))
    cells = [cell for row in table for cell in (*row, *[_PADDING] * (width - len(row)))]
    return TritonTensor(name, "BYTES", (len(table), width), cells)
