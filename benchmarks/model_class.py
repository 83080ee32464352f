"""Tokens a second from nemoserve's own model class, beside vLLM's Llama on the same weights.

python -m benchmarks.model_class [--rounds N] [--checkpoint LLAMA]

Each class runs in vLLM's `LLM`, in a process of its own, and the two take turns.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.bare_vllm import spec_like_ours
from benchmarks.checkpoints import llama
from benchmarks.megatron_writer import write_torch_dist
from benchmarks.rounds import alternating
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from tests.support.references import ATLAS

if TYPE_CHECKING:
    from vllm import LLM

MODEL_TYPES = ("llama", "megatron_gpt")
BATCH_SIZES = (1, 16)
PROMPT_TOKENS = 32
ANSWER_TOKENS = 32
SHORTEST_TURN_S = 2
_OPTIONS = ("model", "dtype", "max_model_len", "enforce_eager", "kv_cache_memory_bytes", "distributed_executor_backend")


@cache
def _engine(checkpoint: Path, model_type: str, cache_dir: Path) -> "LLM":
    args = {"checkpoint": str(checkpoint), "model_type": model_type, "cache_dir": str(cache_dir), "max_model_len": 256}
    spec = spec_like_ours(args)
    os.environ.update(spec.environment | {"VLLM_LOGGING_LEVEL": "ERROR"})
    from vllm import LLM

    return LLM(**{key: spec.options[key] for key in _OPTIONS if key in spec.options}, enable_prefix_caching=False)


def _tokens_a_second(checkpoint: Path, model_type: str, cache_dir: Path, batch_size: int) -> float:
    engine = _engine(checkpoint, model_type, cache_dir)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [3 + number] * PROMPT_TOKENS} for number in range(batch_size)]
    params = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True, detokenize=False)
    started, tokens = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SHORTEST_TURN_S:
        tokens += sum(len(result.outputs[0].token_ids) for result in engine.generate(prompts, params, use_tqdm=False))
    return tokens / elapsed


def compare(name: str, checkpoint: Path, cache_dir: Path, rounds: int) -> None:
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {model_type: stack.enter_context(ProcessPoolExecutor(1, spawn)) for model_type in MODEL_TYPES}
        for batch_size in BATCH_SIZES:
            speeds: dict[str, list[float]] = {model_type: [] for model_type in MODEL_TYPES}
            for round_index in range(rounds + 1):
                for model_type in alternating(MODEL_TYPES, round_index):
                    turn = processes[model_type].submit(_tokens_a_second, checkpoint, model_type, cache_dir, batch_size)
                    speeds[model_type].append(turn.result())
            vllms, ours = (speeds[model_type][1:] for model_type in MODEL_TYPES)  # The first round warms up.
            medians = [f"{statistics.median(values):.0f}" for values in (vllms, ours)]
            print_row(name, batch_size, *medians, median_and_range(ratios_of(ours, vllms)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--checkpoint", type=Path, help="a Llama of your own, in place of the two usual ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkpoints = {"yours": arguments.checkpoint} if arguments.checkpoint else {}
        checkpoints = checkpoints or {
            "tiny": ATLAS.path,
            "2 layers of width 2,048": llama.generate(scratch, write_torch_dist, layers=2, vocabulary=4096),
        }
        print_heading("Model", "Requests at once", "vLLM's Llama", "Own class", "Ratio (range)")
        for name, checkpoint in checkpoints.items():
            compare(name, checkpoint, scratch / "cache", arguments.rounds)


if __name__ == "__main__":
    main()
