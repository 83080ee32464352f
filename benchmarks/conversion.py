"""Time and memory of `nemoserve convert`, as whole commands flushed to disk, beside `cp` of the same bytes.

python -m benchmarks.conversion [--folder SCRATCH] [--rounds N] [--cold]
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml

from benchmarks.megatron_writer import write_per_rank, write_torch_dist, write_zarr

NEMOSERVE = Path(sys.executable).with_name("nemoserve")
HIDDEN, FFN, HEADS, KV_GROUPS, TP = 2048, 5632, 16, 8, 2
# Name: the writer, the layers, the vocabulary, and how the folder is packed.
CASES = {
    "zarr, 0.3 GB": (write_zarr, 2, 32_000, "tar"),
    "zarr, 3 GB": (write_zarr, 31, 32_000, "tar"),
    "torch_dist, 0.3 GB": (write_torch_dist, 2, 32_000, None),
    "torch_dist, 3 GB": (write_torch_dist, 31, 32_000, None),
    "torch_dist, 2 GB embedding": (write_torch_dist, 1, 512_000, None),
    "per-rank, 3 GB": (write_per_rank, 31, 32_000, "tar"),
    "gzip, 0.3 GB": (write_zarr, 2, 32_000, "gzip"),
    "gzip, 1.2 GB": (write_zarr, 11, 32_000, "gzip"),
}
# A small parent, because a child's peak memory starts from its parent's.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


def tensors(layers, vocabulary):
    shapes = {
        "embedding.word_embeddings.weight": (vocabulary, HIDDEN),
        "decoder.final_layernorm.weight": (HIDDEN,),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (layers, HIDDEN),
        "decoder.layers.self_attention.linear_qkv.weight": (layers, HIDDEN * (HEADS + 2 * KV_GROUPS) // HEADS, HIDDEN),
        "decoder.layers.self_attention.linear_proj.weight": (layers, HIDDEN, HIDDEN),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": (layers, HIDDEN),
        "decoder.layers.mlp.linear_fc1.weight": (layers, 2 * FFN, HIDDEN),
        "decoder.layers.mlp.linear_fc2.weight": (layers, HIDDEN, FFN),
    }
    for name, shape in shapes.items():
        yield f"model.{name}", torch.randn(shape[-2:], dtype=torch.bfloat16).expand(shape)


def generate(scratch, write, layers, vocabulary, packing):
    folder = scratch / "checkpoint"
    write(folder if write is write_per_rank else folder / "model_weights", tensors(layers, vocabulary), tp=TP)
    config = {
        "mcore_gpt": True,
        "num_layers": layers,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": FFN,
        "num_attention_heads": HEADS,
        "num_query_groups": KV_GROUPS,
        "encoder_seq_length": 4096,
        "position_embedding_type": "rope",
        "normalization": "rmsnorm",
        "activation": "swiglu",
        "bias": False,
        "tokenizer": {"library": "huggingface", "type": "generated"},
    }
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
    write_tokenizer(folder / "tokenizer", vocabulary)
    if packing is None:
        return folder
    archive = scratch / "checkpoint.nemo"
    subprocess.run(
        ["tar", "-C", folder, *(["-I", "gzip -1"] if packing == "gzip" else []), "-cf", archive, "."], check=True
    )
    shutil.rmtree(folder)
    return archive


def write_tokenizer(folder, size):
    spellings = (map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=n)) for n in itertools.count(1))
    pieces = list(itertools.islice(itertools.chain.from_iterable(spellings), size))
    merges = [f"{piece[:-1]} {piece[-1]}" for piece in pieces if len(piece) > 1]
    folder.mkdir()
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))


def files_of(source):
    return [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]


def prepare_page_cache(source, cold):
    os.sync()
    for path in files_of(source):
        with open(path, "rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(2**24):
                pass


def run(*command):
    """The seconds until the command's output is on disk, and its peak resident megabytes."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    os.sync()
    return time.perf_counter() - start, int(result.stdout.split()[-1]) * 1024 / 1e6


def measure(source, out, rounds, cold):
    commands = {"cp": ["cp", "-r", "--reflink=never", source, out], "convert": [NEMOSERVE, "convert", source, out]}
    results = {name: [] for name in commands}
    for round_ in range(rounds):
        for name in sorted(commands, reverse=bool(round_ % 2)):
            subprocess.run(["rm", "-rf", out], check=True)
            prepare_page_cache(source, cold)
            results[name].append(run(*commands[name]))
    copy, convert = ([seconds for seconds, _ in results[name]] for name in commands)
    ratios = [ours / theirs for ours, theirs in zip(convert, copy, strict=True)]
    return [
        f"{sum(path.stat().st_size for path in files_of(source)) / 1e9:.2f}",
        f"{statistics.median(copy):.2f}",
        f"{statistics.median(convert):.2f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{max(memory for _, memory in results['convert']):.0f}",
        f"{statistics.median(run(NEMOSERVE, 'inspect', source)[0] for _ in range(3)):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--folder", help="where to put up to 7 GB; it must be on a disk (default: the temporary folder)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each command")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options = parser.parse_args()
    print(
        "| Checkpoint | GB read | `cp`, s | `convert`, s | Ratio (range) | Peak MB | `inspect`, s |\n"
        + "|---" * 7
        + "|"
    )
    for name, case in CASES.items():
        if options.only in name:
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                row = measure(generate(Path(scratch), *case), Path(scratch) / "out", options.rounds, options.cold)
            print(f"| {name} | {' | '.join(row)} |", flush=True)
    print(f"\n`--help`: {statistics.median(run(NEMOSERVE, '--help')[0] for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
