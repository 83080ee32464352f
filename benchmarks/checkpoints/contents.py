"""What goes into every generated checkpoint: weights, and a tokenizer of the right size."""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path

import torch

Shape = tuple[int, ...]
# How the configs of NeMo 2 and Megatron-Bridge name these objects.
SILU = {"_call_": False, "_target_": "torch.nn.functional.silu"}
BFLOAT16 = {"_call_": False, "_target_": "torch.bfloat16"}


def random_weight(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """One random matrix stands for every layer and expert, so a large tensor takes little time or memory."""
    return torch.randn(shape[-2:], dtype=dtype).expand(shape)


def write_tokenizer(folder: Path, size: int) -> None:
    """Write a BPE tokenizer in which each token is a shorter one and a letter."""
    tokens = list(itertools.islice(_spellings(), size))
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1]
    folder.mkdir()
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))


def _spellings() -> Iterator[str]:
    """a, b, ... z, aa, ab, and so on."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield "".join(letters)
