"""Merges several tokens of a stream into one event while the engine is busy.

An event costs more than a small model's token, and the events of one frame reach the client together anyway. vLLM's
own `stream_interval` counts tokens and not time, so it would make a slow engine's streams stutter.
"""

import time

from torch import Tensor
from vllm.outputs import RequestOutput
from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from nemoserve.engine.requests.asgi_call import join_interval_s
from nemoserve.engine.requests.generation import Generation


def merge_when_busy(output_processor: OutputProcessor, request_id: str, generation: Generation) -> None:
    """Wraps the method that makes this request's outputs. Use it only for text that no parser reads token by token."""
    state = output_processor.request_states.get(request_id)
    if state is None:
        return
    generation.is_merged = True
    make_output = state.make_request_output
    pending_ids: list[int] = []
    output_due_at = 0.0
    last_step_at = 0.0

    def make_merged_output(
        new_token_ids: list[int],
        pooling_output: Tensor | None,
        finish_reason: FinishReason | None,
        *args: object,
        **kwargs: object,
    ) -> RequestOutput | None:
        nonlocal pending_ids, output_due_at, last_step_at
        pending_ids += new_token_ids
        now = time.monotonic()
        next_step_at = now + (now - last_step_at)  # If it takes as long as this one did.
        last_step_at = now

        if finish_reason is not None:
            del state.make_request_output  # The cycle would keep the state until the next full garbage collection.
        elif generation.has_text and next_step_at < output_due_at:  # The first text never waits.
            return None

        token_ids = pending_ids
        pending_ids = []
        output_due_at = now + join_interval_s()
        return make_output(token_ids, pooling_output, finish_reason, *args, **kwargs)

    state.make_request_output = make_merged_output
