"""Make one event of several tokens while an engine is busy.

An event costs more than a small model's token, and those of one frame reach the client together anyway. vLLM's own
`stream_interval` counts tokens, so it would make a slow engine's streams stutter.
"""

import time
from typing import Any

from nemoserve.engine.requests.asgi_call import Generation, join_interval_s

_BUSY_REQUESTS = 8


def merge_when_busy(output_processor: Any, request_id: str, generation: Generation) -> None:
    """For plain text, which no parser reads token by token."""
    if (state := output_processor.request_states.get(request_id)) is None:
        return
    make_output, held, due, last = state.make_request_output, list[int](), 0.0, 0.0

    def hold_or_make(
        new_token_ids: list[int], pooling_output: Any, finish_reason: Any, *more: Any, **named: Any
    ) -> Any:
        nonlocal held, due, last
        held += new_token_ids
        now = time.monotonic()
        next_is_late, last = now + (now - last) >= due, now
        if finish_reason is not None:
            del state.make_request_output  # The cycle would keep the state until the next full collection.
        elif generation.has_text and not next_is_late and len(output_processor.request_states) >= _BUSY_REQUESTS:
            return None
        token_ids, held, due = held, [], now + join_interval_s()
        return make_output(token_ids, pooling_output, finish_reason, *more, **named)

    state.make_request_output = hold_or_make
