"""What transformers answers, where a reference checkpoint records no answer of its own."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemoserve import convert


class Judge:
    def __init__(self, reference, folder, adapter=None):
        self.folder = convert(reference.path, folder, merge=adapter and adapter.path)
        self.model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).requires_grad_(False)
        self.model.generation_config.stop_strings = None
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)

    def ids(self, prompt):
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def tokens(self, prompt, length, **options):
        ids = self.ids(prompt)
        return self.model.generate(torch.tensor([ids]), max_new_tokens=length, **options)[0, len(ids) :].tolist()

    def text(self, prompt, length, **options):
        before = self.ids(prompt)
        start, whole = self.tokenizer.decode([before, before + self.tokens(prompt, length, **options)], True)
        return whole[len(start) :]

    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]
