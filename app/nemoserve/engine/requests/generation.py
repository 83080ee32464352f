"""What an `AsgiCall` and the engine tell each other about one request, past vLLM's HTTP handlers between them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from nemoserve.protocol.calls import Resumption, Tenant
from nemoserve.protocol.prefill import AskableIngress


class ChatFormat(NamedTuple):
    """An adapter's way to write a chat, for the routes whose bodies have no fields for it."""

    template: str
    add_special_tokens: bool | None
    keeps_special_tokens: bool


class PrefillOffer(NamedTuple):
    """What a decoder needs to have a prompt computed elsewhere."""

    ingress: AskableIngress
    min_prompt_tokens: int
    engine: str  # As a `Prompt` has it.


@dataclass
class Generation:
    """An output is recorded before its events are sent, so the client never has text for tokens that are not known."""

    # For the engine.
    resumption: Resumption | None = None
    tenant: Tenant | None = None
    bos_id: int | None = None  # To put before the prompt.
    chat_format: ChatFormat | None = None
    unreported_stops: Sequence[str] = ()  # Stop strings that stand in for EOS, and are to look like it.
    is_plain_text: bool = False  # Whether no parser reads the answer token by token.
    is_beam_search: bool = False  # If so, each step comes as a prompt of its own.
    prefill_offer: PrefillOffer | None = None

    # From the engine.
    not_resumable: str | None = None  # Why another replica could not continue this answer.
    token_ids: list[int] = field(default_factory=list)  # Streamed, and not yet in a frame.
    output_sizes: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    # Each counts the tokens of a prompt whose answer is not streamed, until that has ended.
    pending_counts: list[Callable[[], int]] = field(default_factory=list)
    is_merged: bool = False  # Whether the engine gathers its tokens itself, so that no event need wait again.
    started: bool = False
    has_text: bool = False
    finished: bool = False
    lost: bool = False  # Whether the engine aborted the request, as it does when it shuts down.

    def record_streamed(self, token_ids: Sequence[int]) -> None:
        """A resumed answer begins with the tokens that the client has had, which go into no frame again."""
        is_repeated = self.resumption is not None and self.output_tokens < len(self.resumption.token_ids)
        self.output_tokens += len(token_ids)
        if token_ids and not is_repeated:
            self.token_ids += token_ids
            self.output_sizes.append(len(token_ids))


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)
