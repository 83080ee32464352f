"""Turn the answers to a request's rows into Triton's output tensors."""

from collections.abc import Sequence

import orjson

from nemoserve.protocol.sampling import Completion, Row
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor

_PADDING = b"0"  # What the server of NeMo's Export-Deploy fills short rows with.


def output_tensors(request: InferRequest, rows: Sequence[Row], answers: Sequence[Completion]) -> list[TritonTensor]:
    """Return the outputs that the request asks for, each with a row for each answer.

    One that does not apply is left out. NeMo's clients ask for every output, and take a reply that has only some.
    """
    texts = [[answer.text.encode()] for answer in answers]
    tables = {"outputs": texts, "sentences": texts}  # Different clients of NeMo's read different names.
    if any(row.sampling.log_probs is not None for row in rows):
        tables["log_probs"] = [_log_prob_cells(answer.top_log_probs) for answer in answers]
    if any(row.sampling.prompt_log_probs is not None for row in rows):
        tables["prompt_log_probs"] = [_log_prob_cells(answer.prompt_log_probs) for answer in answers]
    wanted_names = request.outputs or tables
    return [_padded_tensor(name, tables[name]) for name in wanted_names if name in tables]


def _log_prob_cells(positions: Sequence[dict[str, float]]) -> list[bytes]:
    """Write a JSON object for each position, with the log probability of each candidate token, the likeliest first."""
    cells = []
    for candidates in positions:
        likeliest_first = sorted(candidates.items(), key=lambda token_and_log_prob: -token_and_log_prob[1])
        cells.append(orjson.dumps(dict(likeliest_first)))
    return cells


def _padded_tensor(name: str, table: list[list[bytes]]) -> TritonTensor:
    width = max(1, *map(len, table))
    cells = []
    for row in table:
        cells += row
        cells += [_PADDING] * (width - len(row))
    return TritonTensor(name, "BYTES", (len(table), width), cells)
