"""Counts the tokens of answers that are not streamed, while they are generated."""

from vllm.v1.engine.output_processor import OutputProcessor

from nemoserve.engine.requests.generation import Generation


def count_pending_too(generation: Generation, processor: OutputProcessor, request_id: str) -> None:
    """vLLM gives no output for an answer that is not streamed until it ends. With `n`, each answer has a state."""
    if request_id in processor.parent_requests:
        running_ids = list(processor.parent_requests[request_id].child_requests)
    else:
        running_ids = [request_id]

    def count() -> int:
        states = filter(None, map(processor.request_states.get, running_ids))
        return sum(state.detokenizer.num_output_tokens() for state in states if state.detokenizer)

    generation.pending_counts.append(count)
