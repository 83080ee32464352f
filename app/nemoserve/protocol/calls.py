"""What passes between the ingress and a replica: an HTTP request one way, and frames of its answer back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

# vLLM's app has administrative routes too, so only what is listed here reaches it.
INFERENCE_PATHS = tuple(
    """/v1/chat/completions /v1/completions /v1/embeddings /pooling /classify /score /v1/score /rerank /v1/rerank
    /v2/rerank /tokenize /detokenize""".split()
)


class Resumption(NamedTuple):
    """What a client has already been sent of a stream whose replica was lost."""

    token_ids: list[int]
    engine_identity: str
    created: bytes  # The `"created":N` of its events.


class AdapterRef(NamedTuple):
    name: str  # As the client wrote it.
    version: str
    folder: str
    base_fingerprint: str


class Call(NamedTuple):
    path: str
    body: bytes
    request_id: str
    method: str = "POST"
    resumption: Resumption | None = None
    adapter: AdapterRef | None = None
    affinity: str = ""  # The key by which the ingress chooses a replica.


class ResponseHead(NamedTuple):
    status: int
    content_type: bytes
    engine_identity: str
    not_resumable: str | None  # Why another replica could not continue this stream exactly.
    adapter_hit: bool | None = None  # Whether the replica held the adapter already.
    more_headers: tuple[tuple[bytes, bytes], ...] = ()


class Frame(NamedTuple):
    head: ResponseHead | None  # In the first frame only.
    body: bytes
    token_ids: list[int]  # Exactly those that `body` accounts for.
    last: bool


class EngineStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0  # From 0 to 1.


async def whole_answer(frames: AsyncGenerator[Frame, None]) -> tuple[int, bytes]:
    """The status and the body."""
    async with aclosing(frames):
        received = [frame async for frame in frames]
    assert received[0].head is not None
    return received[0].head.status, b"".join(frame.body for frame in received)
