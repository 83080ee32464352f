"""Refuse what only vLLM's worker would check. There, one request that is over a limit ends the whole engine.

The limits are the sizes of the CUDA sampler's tables. They hold on every device, so that a request which works on a
laptop works on GPUs. Importing them would load the CUDA model runner, so a test holds them against it instead.
"""

from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError

MAX_BIASED_TOKENS = 1024
MAX_ALLOWED_TOKENS = 1024
MAX_STOP_TOKENS_WITH_MIN_TOKENS = 128


def require_within_sampler_limits(params: Any, input_processor: Any) -> None:
    _require_at_most(MAX_BIASED_TOKENS, len(params.logit_bias or ()), "logit_bias", "tokens")
    _require_at_most(MAX_ALLOWED_TOKENS, len(params.allowed_token_ids or ()), "allowed_token_ids", "tokens")

    vocabulary = input_processor.model_config.get_vocab_size()  # `max_logprobs` may have been set above it.
    _require_at_most(vocabulary, params.logprobs or 0, "logprobs", "candidates")
    _require_at_most(vocabulary, params.prompt_logprobs or 0, "prompt_logprobs", "candidates")

    if params.min_tokens and params.stop_token_ids:
        stopping = params.clone()
        end_id = input_processor.renderer.get_eos_token_id()
        stopping.update_from_generation_config(input_processor.generation_config_fields, end_id)
        unit = "tokens, the model's own included, when `min_tokens` is set"
        _require_at_most(MAX_STOP_TOKENS_WITH_MIN_TOKENS, len(stopping.all_stop_token_ids), "stop_token_ids", unit)

    if params.bad_words and input_processor.tokenizer is not None:
        banning = params.clone()
        banning.update_from_tokenizer(input_processor.tokenizer)
        tokens = sum(len(word) for word in banning.bad_words_token_ids)
        _require_at_most(envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS, tokens, "bad_words", "tokens in all")


def _require_at_most(limit: int, count: int, parameter: str, unit: str) -> None:
    if count > limit:
        message = f"`{parameter}` may have at most {limit:,} {unit}, and this request has {count:,}. Send fewer."
        raise VLLMValidationError(message, parameter=parameter)
