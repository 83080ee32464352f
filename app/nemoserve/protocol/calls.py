"""What passes between the ingress and a replica: a `Call` one way, and the `Frame`s of its answer back.

A call is one HTTP request, which the replica hands to vLLM's own OpenAI app. A frame is one piece of the HTTP response.
The Python API and batch jobs talk to their engines in the same terms.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

CHAT_PATH = "/v1/chat/completions"
BATCHED_CHAT_PATH = "/v1/chat/completions/batch"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
INVOCATIONS_PATH = "/invocations"
TOKENIZER_INFO_PATH = "/tokenizer_info"  # The only one that takes a GET.

# vLLM's app has administrative routes too, so only what is listed here reaches it.
INFERENCE_PATHS: tuple[str, ...] = (
    CHAT_PATH,
    BATCHED_CHAT_PATH,
    "/v1/completions",
    RESPONSES_PATH,
    MESSAGES_PATH,
    f"{MESSAGES_PATH}/count_tokens",
    "/generative_scoring",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/tokenize",
    "/detokenize",
    INVOCATIONS_PATH,
)


class Resumption(NamedTuple):
    """What a client has already been sent of a stream whose replica was lost, so that another can go on from there."""

    token_ids: list[int]  # The generated tokens that the client has had.
    engine_identity: str  # That of the lost replica. Only an engine of the same identity may continue the stream.
    output_sizes: Sequence[int]  # How many of those tokens came in each of the engine's outputs.
    events: int  # How many events the client has had.
    ids: Sequence[bytes]  # The ids and timestamps in those events, which the remaining ones must repeat.


class Tenant(NamedTuple):
    """Whose request a call is, as far as an engine needs to know."""

    name: str = ""  # Tenants take turns when the engine has a queue.
    has_own_cache: bool = False  # Whether its cached prefixes are kept from all others.
    min_priority: int | None = None


class AdapterRef(NamedTuple):
    """The converted LoRA adapter that a call is to run with."""

    name: str  # As the client wrote it.
    version: str  # It changes when the adapter is replaced.
    folder: str  # Where the replica loads it from.
    base_fingerprint: str  # Identifies the base model whose layers and shapes the adapter was found to match.


class Call(NamedTuple):
    """One HTTP request for a replica's engine."""

    path: str
    body: bytes
    request_id: str
    method: str = "POST"
    resumption: Resumption | None = None  # Set if the call continues a stream that another replica began.
    adapter: AdapterRef | None = None  # None for the base model.
    affinity: str = ""  # The key by which the ingress chooses a replica, so that similar calls meet on the same one.
    version: str | None = None  # Set if only this version of the model may answer.
    avoid: tuple[str, ...] = ()  # Replicas that have turned requests away. One gets it only if there is no other.
    tenant: Tenant | None = None  # Set by the ingress, which then also gets frames that only report usage.


class ResponseHead(NamedTuple):
    """The status and headers of an HTTP response, with what the ingress needs to know of the engine behind it."""

    status: int
    content_type: bytes
    engine_identity: str  # It is equal for engines that can continue each other's streams.
    not_resumable: str | None  # Why another replica could not continue this stream exactly, or None if it could.
    adapter_hit: bool | None = None  # Whether the replica had the adapter loaded already. None without an adapter.
    more_headers: tuple[tuple[bytes, bytes], ...] = ()  # Further headers to pass on to the client.
    version: str | None = None  # The version of the model that answers. Only a replica sets it.


class Frame(NamedTuple):
    """One message from a replica to the ingress, with the next piece of an HTTP response.

    The bodies of a call's frames, joined, are the body of the response. In a stream, a frame holds the server-sent
    events that vLLM has written since the last frame. That may be several tokens' worth, since each message has a cost.
    """

    head: ResponseHead | None  # In the frame that begins the response. Any before that only report usage.
    body: bytes
    token_ids: list[int]  # Exactly the tokens that `body` accounts for. The ingress keeps them for a `Resumption`.
    last: bool  # Whether the response ends with this frame.
    prompt_tokens: int = 0  # This and the next count the whole request so far.
    output_tokens: int = 0
    output_sizes: Sequence[int] = ()  # This and the next two are what the frame adds to a `Resumption`.
    events: int = 0
    ids: Sequence[bytes] = ()


class EngineStats(NamedTuple):
    """How busy an engine is, as vLLM's scheduler last reported it."""

    running: int = 0  # Requests in the current batch.
    waiting: int = 0  # Requests in vLLM's queue.
    kv_cache_usage: float = 0.0  # From 0 to 1.


def joined(frames: Sequence[Frame]) -> Frame:
    """One frame that says what these successive ones do."""
    return frames[-1]._replace(
        head=next((frame.head for frame in frames if frame.head), None),
        body=b"".join(frame.body for frame in frames),
        token_ids=[token for frame in frames for token in frame.token_ids],
        output_sizes=[size for frame in frames for size in frame.output_sizes],
        events=sum(frame.events for frame in frames),
        ids=[event_id for frame in frames for event_id in frame.ids],
    )


async def whole_answer(frames: AsyncGenerator[Frame, None]) -> tuple[int, bytes]:
    """Wait for all the frames of a response, and return its HTTP status and its body."""
    async with aclosing(frames):
        received = [frame async for frame in frames]
    head = received[0].head
    assert head is not None
    return head.status, b"".join(frame.body for frame in received)
