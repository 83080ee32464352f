"""What transformers answers, where a reference checkpoint records no answer of its own."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemoserve import convert


class Judge:
    """A reference checkpoint, converted into `folder` and run by transformers. A prompt is text or token ids."""

    def __init__(self, reference, folder, adapter=None):
        self.folder = convert(
            reference.path, folder, merge=adapter.path if adapter else None, tokenizer=reference.tokenizer
        )
        options = {"dtype": torch.float32, "attn_implementation": "eager"}  # The default leaves out Gemma 2's soft cap.
        self.model = AutoModelForCausalLM.from_pretrained(self.folder, **options).requires_grad_(False)
        self.model.generation_config.stop_strings = None
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)

    def ids(self, prompt):
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def tokens(self, prompt, length, **options):
        """The ids that follow the prompt. `options` are those of transformers' `generate`."""
        ids = self.ids(prompt)
        return self.model.generate(torch.tensor([ids]), max_new_tokens=length, **options)[0, len(ids) :].tolist()

    def text(self, prompt, length, **options):
        """The text that follows the prompt. It is decoded with the prompt, so that a leading space is kept."""
        prompt_ids = self.ids(prompt)
        all_ids = prompt_ids + self.tokens(prompt, length, **options)
        prompt_text, whole_text = self.tokenizer.decode([prompt_ids, all_ids], skip_special_tokens=True)
        return whole_text[len(prompt_text) :]

    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]
