"""Puts an adapter's virtual tokens before a prompt, and keeps them out of all that the client sees.

vLLM takes a prompt that is embeddings in some positions and token ids in the others. The embeddings are part of the
prefix cache's key, and have no id by which a request could name them.
"""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager

import torch
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.renderers import hf as hf_renderer

from nemoserve.engine.vllm_internals.continuation import Outputs
from nemoserve.protocol.sampling import FIT_CONTEXT


@contextmanager
def refusing_clients_embeddings(model_config: ModelConfig) -> Iterator[None]:
    """Start an engine inside this. Its workers then take embeddings, but its HTTP handlers act as if they did not.

    Otherwise a client could send tensors of its own, and the tokenizer would gain a token that the model lacks.
    """
    add_placeholder = hf_renderer._ensure_prompt_embeds_placeholder_token
    hf_renderer._ensure_prompt_embeds_placeholder_token = lambda tokenizer: None
    try:
        yield
    finally:
        hf_renderer._ensure_prompt_embeds_placeholder_token = add_placeholder
    model_config.enable_prompt_embeds = False  # The workers have their own copy by now.


def within_context(prompt: EngineInput, params: SamplingParams, virtual_count: int, context: int) -> SamplingParams:
    """Repeat vLLM's check of a request's length, this time with the virtual tokens."""
    if prompt["type"] != "token":
        raise VLLMValidationError("A p-tuning adapter takes only text or token ids.")
    prompt_count = len(prompt["prompt_token_ids"])
    room = context - virtual_count - prompt_count
    if params.max_tokens is not None and params.max_tokens <= room:
        return params
    # For a request that sets no limit, vLLM has put in all the room that it knew of.
    wants_the_rest = params.max_tokens in (None, context - prompt_count) or (params.extra_args or {}).get(FIT_CONTEXT)
    if room < 1 or not wants_the_rest:
        raise VLLMValidationError(
            f"The model's context is {context} tokens. The adapter takes {virtual_count} and the prompt "
            f"{prompt_count}, which leaves {max(room, 0)} for the answer. Shorten the prompt, or lower `max_tokens`."
        )
    shortened = params.clone()
    shortened.max_tokens = room
    shortened.min_tokens = min(params.min_tokens, room)
    return shortened


def with_virtual_tokens(prompt: EngineInput, table: torch.Tensor) -> EngineInput:
    token_ids = prompt["prompt_token_ids"]
    # These ids are never embedded. One that the prompt has anyway adds nothing to a repetition penalty.
    stand_ins = token_ids[:1] * len(table)
    return prompt | {
        "type": "embeds",
        "prompt_embeds": torch.cat([table, table.new_zeros(len(token_ids), table.shape[1])]),
        "prompt_token_ids": stand_ins + token_ids,
        "is_token_ids": [False] * len(table) + [True] * len(token_ids),
    }


async def without_virtual_tokens(outputs: Outputs, count: int) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            output.prompt_token_ids = output.prompt_token_ids[count:]
            output.num_cached_tokens = max(0, (output.num_cached_tokens or 0) - count)
            if output.prompt_logprobs:  # As for any prompt, the first token has none.
                scores = type(output.prompt_logprobs)()
                scores.extend([None, *output.prompt_logprobs[count + 1 :]])
                output.prompt_logprobs = scores
            yield output
