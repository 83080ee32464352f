"""A tokenizer on its way to `tokenizer.json`, whatever it was read from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Tokenizer:
    kind: str
    ids: dict[str, int]  # Every token, the added ones included.
    stages: Callable[[], Json]  # tokenizer.json without its added tokens. Deriving merges is slow, so it waits.
    added: dict[str, Json] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # Such as "bos_token" -> "<s>".
    adds_bos: bool | None = None  # None where the format has no habit of its own.
    parses_special_tokens: bool = True  # Whether "<s>" in a text is that token, or three characters.
    chat_template: str | None = None
    generation_config: Json = field(default_factory=dict)

    @property
    def size(self) -> int:
        return 1 + max(self.ids.values())

    def add_token(self, content: str, token_id: int | None = None, **properties: Any) -> None:
        """Make `content` an added token, with the next free id if it is new."""
        if content not in self.ids:
            self.ids[content] = self.size if token_id is None else token_id
        defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        chosen = {name: properties.get(name, default) for name, default in defaults.items()}
        self.added.setdefault(content, {"id": self.ids[content], "content": content, **chosen})

    def set_role(self, role: str, content: str) -> None:
        self.add_token(content)
        self.roles[role] = content

    def role_id(self, role: str) -> int | None:
        return self.ids[self.roles[role]] if role in self.roles else None


def bpe_model(vocabulary: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Json:
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def merges_by_priority(priorities: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken rank pieces, not pairs: any two pieces that spell a third may merge, lowest first."""
    merges = [
        (priority, -cut, piece[:cut], piece[cut:])
        for piece, priority in priorities.items()
        for cut in range(1, len(piece))
        if piece[:cut] in priorities and piece[cut:] in priorities
    ]
    # Of equals they take the leftmost, which in a run of one character is the pair with the longer left side.
    merges.sort(key=lambda merge: merge[:2])
    return [(left, right) for _, _, left, right in merges]


def split_stage(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
