"""Lets an answer simply end where the context does, as in NeMo, where vLLM would refuse its `max_tokens`."""

from vllm.config import ModelConfig
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.renderers.params import TokenizeParams

from nemoserve.protocol.sampling import FIT_CONTEXT


def let_answers_end_with_the_context() -> None:
    """Patches vLLM to skip its check of `max_tokens` for a request with `FIT_CONTEXT`. The handler then trims it."""
    build_strictly = CompletionRequest.build_tok_params

    def build_tok_params(request: CompletionRequest, model_config: ModelConfig) -> TokenizeParams:
        if (request.vllm_xargs or {}).get(FIT_CONTEXT):
            request = request.model_copy(update={"max_tokens": 1})  # Only the check sees this copy.
        return build_strictly(request, model_config)

    CompletionRequest.build_tok_params = build_tok_params
