"""The reference checkpoints, and ways to make altered copies of them."""

import json
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from nemoserve.cli.main import main

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests" / "reference_checkpoints"
NEMO_CLIENTS = ROOT / ".venv" / "nemo-clients"  # `make test-all` installs them.


@dataclass(frozen=True)
class Reference:
    """A folder in tests/reference_checkpoints: a checkpoint, and what the model gave before it was saved."""

    name: str

    @property
    def folder(self):
        return CHECKPOINTS / self.name

    @property
    def expected(self):
        return json.loads((self.folder / "expected.json").read_text())

    @property
    def path(self):
        """The checkpoint itself, which is a file or a folder."""
        return self.folder / self.expected["checkpoint"]

    @property
    def tokenizer(self):
        """The tokenizer's folder, for a checkpoint that only names its tokenizer. Otherwise None."""
        return self.folder / self.expected["tokenizer_dir"] if "tokenizer_dir" in self.expected else None

    @property
    def base(self):
        """The model that this adapter was trained on."""
        return Reference(self.expected["base"])

    def unpacked(self, destination):
        """Copy the checkpoint into a folder, where a test may change it."""
        if self.path.is_dir():
            shutil.copytree(self.path, destination)
        else:
            with tarfile.open(self.path) as archive:
                archive.extractall(destination)
        return destination

    def logit_error(self, converted, adapter=None):
        """The largest difference from the logits of the live Megatron model."""
        from safetensors.torch import load_file

        expected = load_file(self.folder / "expected.safetensors")
        difference = logits(converted, expected["input_ids"], adapter) - expected["logits"]
        return difference.abs().max().item()


ATLAS = Reference("atlas")
ZARR = Reference("nemo1-llama-zarr-tp2")
TRAINED = Reference("nemo2-llama31-tp2-trained")
LORA = Reference("nemo1-lora")  # For ZARR.
LORA_TP2 = Reference("nemo1-lora-tp2")  # For ZARR.
BRIDGE = Reference("bridge-llama32-tp2")


def logits(folder, input_ids, adapter=None):
    """What transformers computes for a converted model, which must load with no tensor missing or left over."""
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model(input_ids).logits


def edit_config(folder, **changes):
    """Change the model's settings in an unpacked NeMo 1 or NeMo 2 checkpoint."""
    path = next(path for path in (folder / "model_config.yaml", folder / "context/model.yaml") if path.exists())
    document = yaml.safe_load(path.read_text())
    document.get("config", document).update(changes)
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    return folder


def edit_adapter_weights(folder, change):
    """Rewrite the state dict of an unpacked NeMo 1 adapter."""
    import torch

    path = folder / "model_weights.ckpt"
    torch.save(change(torch.load(path)), path)
    return folder


def pack(folder, archive, top=".", mode="w"):
    with tarfile.open(archive, mode) as tar:
        tar.add(folder, arcname=top)
    return archive


def contents(folder):
    """The bytes of each file in the folder, by its name."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run_cli(capsys, *words):
    """Run `nemoserve` in this process. Returns the exit status and all that was printed."""
    status = main([str(word) for word in words])
    printed = capsys.readouterr()
    return status, printed.out + printed.err
