"""The one form that every tokenizer is read into, and from which `tokenizer.json` is written.

The `tokenizers` library runs a text through a pipeline of stages: normalizer, pre-tokenizer, model and decoder.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from nemoserve.json_types import JsonObject

# How an added token is matched in a text, unless its own entry says otherwise.
_ADDED_TOKEN_DEFAULTS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


@dataclass
class Tokenizer:
    """A description of a tokenizer. It does not tokenize anything itself."""

    kind: str  # The format that it was read from, to tell the user.
    ids: dict[str, int]  # The id of every token, the added ones included.
    # Builds tokenizer.json without its added tokens. Deriving merges is slow, so it waits until they are wanted.
    stages: Callable[[], JsonObject]
    added: dict[str, JsonObject] = field(default_factory=dict)  # The entries of `added_tokens`, by their text.
    roles: dict[str, str] = field(default_factory=dict)  # Such as "bos_token" -> "<s>".
    adds_bos: bool | None = None  # Whether it starts each text with BOS. None if its format does not say.
    parses_special_tokens: bool = True  # Whether "<s>" in a text is that token, or three characters.
    chat_template: str | None = None
    generation_config: JsonObject = field(default_factory=dict)

    @property
    def size(self) -> int:
        """How many embedding rows its ids need."""
        return 1 + max(self.ids.values())

    def add_token(self, content: str, token_id: int | None = None, **properties: object) -> None:
        """Make `content` an added token, which is never split. A new one gets `token_id`, or else the next free id."""
        if content not in self.ids:
            self.ids[content] = self.size if token_id is None else token_id
        flags = {name: properties.get(name, default) for name, default in _ADDED_TOKEN_DEFAULTS.items()}
        self.added.setdefault(content, {"id": self.ids[content], "content": content, **flags})

    def remove_token(self, content: str) -> None:
        """Take away an added token. One that is part of the vocabulary itself stays."""
        if self.added.pop(content, None):
            del self.ids[content]

    def set_role(self, role: str, content: str) -> None:
        """Make `content` the token for a role such as "eos_token", and add it if it is new."""
        self.add_token(content)
        self.roles[role] = content

    def role_id(self, role: str) -> int | None:
        return self.ids[self.roles[role]] if role in self.roles else None


def bpe_model(vocabulary: dict[str, int], merges: list[tuple[str, str]], **options: object) -> JsonObject:
    """The `model` stage of a BPE tokenizer."""
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def merges_by_priority(priorities: dict[str, float]) -> list[tuple[str, str]]:
    """Derive a list of BPE merges from a vocabulary that ranks pieces, as SentencePiece and tiktoken do, not pairs.

    Any two pieces that spell a third may merge, and the merge whose result has the lowest number comes first.
    """
    merges = [
        (piece[:cut], piece[cut:])
        for piece in priorities
        for cut in range(1, len(piece))
        if piece[:cut] in priorities and piece[cut:] in priorities
    ]

    def sort_key(merge: tuple[str, str]) -> tuple[float, int]:
        left, right = merge
        # Of equals they take the leftmost, which in a run of one character is the pair with the longer left side.
        return priorities[left + right], -len(left)

    return sorted(merges, key=sort_key)


def split_stage(pattern: str) -> JsonObject:
    """A pre-tokenizer that makes each match of a regular expression a word of its own."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
