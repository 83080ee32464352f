"""A training run's folder, written as NeMo writes it, whose weights drift away from those of a reference."""

import functools
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from nemoserve import convert
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.references import ZARR, edit_config

_DRIFT = 0.5  # As a share of each tensor's spread. It is enough to change the greedy tokens.
_NEAR_TIE = 1e-3  # Batching can flip a choice between logits that are this close.
_stored_tensors = functools.cache(stored_tensors)


def drifted(reference, step):
    """The reference's tensors at a step. At step 0 they are its own."""
    generator = torch.Generator().manual_seed(step)
    return {
        name: tensor + bool(step) * _DRIFT * tensor.std() * torch.randn(tensor.shape, generator=generator)
        for name, tensor in _stored_tensors(reference).items()
    }


def with_nan(tensors):
    next(tensor for name, tensor in tensors.items() if "linear_fc2" in name).view(-1)[-1] = torch.nan


def overflowing(tensors):
    """Each weight is finite, and what the model computes from them is not."""
    for name, tensor in tensors.items():
        if "linear_fc" in name:
            tensor.mul_(1e30)


class Trainer:
    def __init__(self, folder, reference=ZARR):
        self.folder = folder / "checkpoints"
        self.folder.mkdir(parents=True)
        self._scratch = folder
        self._reference = reference
        self._models = {}

    def path(self, step):
        return self.folder / f"gpt--val_loss={1000 / (step + 1):.2f}-step={step}-consumed_samples={8 * step}.0"

    def _marker(self, step):
        return self.path(step).with_name(self.path(step).name + "-unfinished")

    def begin_save(self, step, alter=lambda tensors: None, **settings):
        self._marker(step).touch()
        tensors = drifted(self._reference, step)
        alter(tensors)
        edit_config(with_weights(self._reference, self.path(step), tensors), **settings)

    def save(self, step, alter=lambda tensors: None, **settings):
        self.begin_save(step, alter, **settings)
        self._marker(step).unlink()
        return self.path(step)

    def leave_half_written(self, step):
        self.begin_save(step)
        weights = self.path(step) / "model_weights.ckpt"
        weights.write_bytes(weights.read_bytes()[:1000])

    def delete(self, step):
        self._marker(step).touch()
        shutil.rmtree(self.path(step))
        self._marker(step).unlink()

    def model_at(self, step):
        """The weights of a step in transformers. They come from a copy, since the run's own may be gone."""
        if step not in self._models:
            source = with_weights(self._reference, self._scratch / f"copy-{step}", drifted(self._reference, step))
            folder = convert(source, self._scratch / f"converted-{step}", tokenizer=self._reference.tokenizer)
            self._models[step] = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        return self._models[step]

    def log_probabilities(self, step, prompt_ids, answer_ids):
        """A row for each token of the answer."""
        logits = self.model_at(step)(torch.tensor([prompt_ids + answer_ids])).logits[0, len(prompt_ids) - 1 : -1]
        return logits.log_softmax(-1)

    def is_greedy_answer(self, step, prompt_ids, answer_ids):
        scores = self.log_probabilities(step, prompt_ids, answer_ids)
        chosen = scores.gather(1, torch.tensor(answer_ids)[:, None])[:, 0]
        return bool((scores.max(-1).values - chosen < _NEAR_TIE).all())


def step_of_version(version):
    return int(version.partition("-")[0])


def scramble(converted, folder):
    """Copy a converted model, with other values in every tensor."""
    shutil.copytree(converted, folder)
    generator = torch.Generator().manual_seed(0)
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(converted / shard.name)
        for name, tensor in tensors.items():
            tensors[name] = tensor * (0.5 + torch.rand(tensor.shape, generator=generator)).to(tensor.dtype) + 0.01
        save_file(tensors, shard, {"format": "pt"})
    return folder
