"""Answer a prefiller's one kind of call: compute a prompt, and keep its blocks for as long as the call is open."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, suppress

import orjson

from nemoserve.background import run_to_its_end
from nemoserve.engine.interface import Engine
from nemoserve.errors import RefusedError, ReplicaLostError
from nemoserve.protocol.calls import Call, Frame, ResponseHead
from nemoserve.protocol.prefill import ORPHANED_BLOCKS_LAST_S, Prompt, current_ingress


async def answer_prefill(
    engine: Engine, identity: str, call: Call, adapter_loaded: AbstractAsyncContextManager[object]
) -> AsyncGenerator[Frame, None]:
    """`identity` is what this engine would write as a prompt's `engine`."""
    prompt = Prompt(*orjson.loads(call.body))
    if prompt.engine != identity:  # vLLM would take the blocks in silence.
        raise RefusedError("The prefiller has other weights than the decoder.", 409, "other_version")
    ingress = current_ingress.get()
    request_id = uuid.uuid4().hex
    may_be_read = False
    try:
        async with adapter_loaded:
            location = await engine.prefill(prompt, call.adapter.version if call.adapter else None, request_id)
        may_be_read = True
        yield Frame(ResponseHead(200, b"application/json", identity, None), location, [], False)
        await asyncio.Event().wait()
    except Exception:
        if engine.dead:
            raise ReplicaLostError("its engine died") from None
        raise
    finally:
        is_orphaned = may_be_read and ingress is not None and not ingress.is_connected
        run_to_its_end(_release(engine, request_id, ORPHANED_BLOCKS_LAST_S if is_orphaned else 0))


async def _release(engine: Engine, request_id: str, after_s: float) -> None:
    await asyncio.sleep(after_s)
    with suppress(Exception):  # The engine may have been stopped meanwhile.
        await engine.release_blocks(request_id)
