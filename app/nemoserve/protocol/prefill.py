"""How a decoder has a prefiller compute a prompt. The ingress stands between them, and only the blocks go directly.

In the middle of a call, the decoder asks its ingress a question, which is a `Prompt`. The ingress sends that on as a
call to a prefiller, whose one frame says where the blocks are, and replies with that frame's body. The prefiller keeps
the blocks for as long as its call is open, and the ingress keeps it open until the decoder has closed its question.
"""

from contextvars import ContextVar
from typing import NamedTuple, Protocol

PREFILL_PATH = "/prefill"  # Clients cannot reach it, since it is none of `INFERENCE_PATHS`.

# Once the connection to a decoder is lost, its blocks are kept this long. By then the decoder too knows of the loss,
# and has dropped the request. It could otherwise read blocks that another prompt has been given.
ORPHANED_BLOCKS_LAST_S = 45


class Prompt(NamedTuple):
    token_ids: list[int]
    cache_salt: str | None
    engine: str  # It is equal for engines whose weights and KV layout are.


class Question(Protocol):
    async def reply(self) -> bytes | None:
        """Where the blocks are, or None if the decoder is to compute them."""

    def close(self, moved_tokens: int) -> None:
        """Say that nothing more will be read from the prefiller."""


class AskableIngress(Protocol):
    """The ingress that sent a call, as the replica that runs the call sees it."""

    @property
    def is_connected(self) -> bool: ...

    def ask(self, prompt: Prompt) -> Question: ...


current_ingress: ContextVar[AskableIngress | None] = ContextVar("current_ingress", default=None)
