"""The reference checkpoints, and ways to make altered copies of them."""

import json
import shutil
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from nemoserve import convert
from nemoserve.cli.main import main

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests" / "reference_checkpoints"
NEMO_CLIENTS = ROOT / ".venv" / "nemo-clients"  # `make test-all` installs them.
OTHER_CLIENTS = ROOT / ".venv" / "other-clients"  # These too.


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
    def family(self):
        """The family that it converts to. A few references record what NeMo calls the model instead."""
        if self.name == "nemo1-premcore-gpt2b":
            return "stablelm"
        return {"gpt": "gpt2", "chatglm": "glm"}.get(self.expected["family"], self.expected["family"])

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

    def converted_with(self, folder, **changes):
        """Convert a copy whose model settings have these changes, and return the converted folder."""
        return convert(
            edit_config(self.unpacked(folder / "source"), **changes), folder / "out", tokenizer=self.tokenizer
        )

    def logit_error(self, converted, adapter=None):
        """The largest difference from the logits of the live Megatron model."""
        from safetensors.torch import load_file

        expected = load_file(self.folder / "expected.safetensors")
        found = logits(converted, expected["input_ids"], adapter)
        if "vision_config" in read_json(converted / "config.json"):  # Its logits leave out the tokens for images.
            found = found[..., : self.expected["tokenizer_vocab_size"]]
        difference = found - expected["logits"]
        return difference.abs().max().item()


ATLAS = Reference("atlas")
ZARR = Reference("nemo1-llama-zarr-tp2")
TRAINED = Reference("nemo2-llama31-tp2-trained")
LORA = Reference("nemo1-lora")  # For ZARR.
LORA_TP2 = Reference("nemo1-lora-tp2")  # For ZARR.
BRIDGE = Reference("bridge-llama32-tp2")
MIXTRAL = Reference("nemo2-mixtral-ep2")

_ALL = [Reference(folder.name) for folder in sorted(CHECKPOINTS.iterdir()) if folder.is_dir()]
# Only nemoserve's own class computes these, so transformers cannot run them.
WITHOUT_STANDARD_CLASS = [
    Reference(name) for name in ("nemo2-gpt-mix-tp2", "nemo2-mixtral-presoftmax", "nemo2-llama-nemotron-nas")
]
# A retrieval or reward model records its `task`, and an adapter its `base`.
GENERATIVE = [
    reference
    for reference in _ALL
    if reference.expected.keys().isdisjoint({"task", "base"}) and reference not in WITHOUT_STANDARD_CLASS
]


def load_in_transformers(folder):
    """Load a converted model, which must have no tensor missing or left over."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    takes_images = "vision_config" in read_json(folder / "config.json")
    model, loading = (AutoModelForImageTextToText if takes_images else AutoModelForCausalLM).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # The others leave out Gemma 2's soft cap.
        output_loading_info=True,
    )
    assert not any(loading.values()), loading
    return model


def logits(folder, input_ids, adapter=None):
    """What transformers computes for a converted model."""
    import torch

    model = load_in_transformers(folder)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model(input_ids).logits


def config_path(folder):
    """The training config of an unpacked checkpoint that has one in YAML."""
    patterns = ("model_config.yaml", "context/model.yaml", "iter_*/run_config.yaml")
    return next(path for pattern in patterns for path in folder.glob(pattern))


@contextmanager
def editing_config(folder):
    """Yield the whole training config of an unpacked checkpoint, and save it afterwards."""
    path = config_path(folder)
    document = yaml.load(path.read_text(), yaml.CSafeLoader)
    yield document
    path.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False))


def set_in_model_section(document, changes):
    """In Megatron-Bridge's nested form, a key goes to the level that has it already."""
    section = next((document[name] for name in ("config", "model", "args") if name in document), document)
    for key, value in changes.items():
        level = section["transformer"] if key in section.get("transformer", {}) and key != "_target_" else section
        level[key] = value


def edit_config(folder, **changes):
    """Change the model's settings in an unpacked checkpoint."""
    with editing_config(folder) as document:
        set_in_model_section(document, changes)
    return folder


def read_json(path):
    return json.loads(path.read_text())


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
