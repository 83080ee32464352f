"""Refuses what only vLLM's worker would check. There, one request that is over a limit ends the whole engine.

The limits are the sizes of the CUDA sampler's tables. They hold on every device, so that a request which works on a
laptop works on GPUs. Importing them would load the CUDA model runner, so a test compares them with it instead.
"""

from vllm import SamplingParams, envs
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

MAX_BIASED_TOKENS = 1024
MAX_ALLOWED_TOKENS = 1024
MAX_STOP_TOKENS_WITH_MIN_TOKENS = 128


def require_within_sampler_limits(params: SamplingParams, input_processor: InputProcessor) -> None:
    """Raises the error for which vLLM's handlers answer 400, if the request is over a limit."""
    _require_at_most(MAX_BIASED_TOKENS, len(params.logit_bias or ()), "logit_bias", "tokens")
    _require_at_most(MAX_ALLOWED_TOKENS, len(params.allowed_token_ids or ()), "allowed_token_ids", "tokens")

    vocab_size = input_processor.model_config.get_vocab_size()  # `max_logprobs` may have been set above it.
    _require_at_most(vocab_size, params.logprobs or 0, "logprobs", "candidates")
    _require_at_most(vocab_size, params.prompt_logprobs or 0, "prompt_logprobs", "candidates")

    if params.min_tokens and params.stop_token_ids:
        with_model_stops = params.clone()
        eos_token_id = input_processor.renderer.get_eos_token_id()
        with_model_stops.update_from_generation_config(input_processor.generation_config_fields, eos_token_id)
        unit = "tokens, the model's own included, when `min_tokens` is set"
        stop_token_count = len(with_model_stops.all_stop_token_ids)
        _require_at_most(MAX_STOP_TOKENS_WITH_MIN_TOKENS, stop_token_count, "stop_token_ids", unit)

    if params.bad_words and input_processor.tokenizer is not None:
        tokenized = params.clone()
        tokenized.update_from_tokenizer(input_processor.tokenizer)
        token_count = sum(len(word) for word in tokenized.bad_words_token_ids)
        _require_at_most(envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS, token_count, "bad_words", "tokens in all")


def _require_at_most(limit: int, count: int, parameter: str, unit: str) -> None:
    if count > limit:
        message = f"`{parameter}` may have at most {limit:,} {unit}, and this request has {count:,}. Send fewer."
        raise VLLMValidationError(message, parameter=parameter)
