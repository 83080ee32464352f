"""Takes the grammar of a resumed answer through the tokens so far, which vLLM sees as the end of a prompt."""

from copy import copy
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

ANSWERED_TOKENS = "nemoserve_answered_tokens"  # In a request's `extra_args`: how many of its prompt's tokens they are.


@cache
def let_grammars_resume() -> None:
    """The engine core compiles a grammar in a thread, and an error there fails only that request."""
    from vllm.v1.structured_output import StructuredOutputManager

    compile_grammar = StructuredOutputManager._create_grammar

    def create_grammar(manager: "StructuredOutputManager", request: "Request") -> "StructuredOutputGrammar":
        grammar = compile_grammar(manager, request)
        if answered := (request.sampling_params.extra_args or {}).get(ANSWERED_TOKENS):
            _advance(manager, request, grammar, answered)
        return grammar

    StructuredOutputManager._create_grammar = create_grammar


def _advance(
    manager: "StructuredOutputManager", request: "Request", grammar: "StructuredOutputGrammar", answered: int
) -> None:
    """The manager itself is given each token, since it knows which are reasoning, and so outside the grammar."""
    state = copy(request.structured_output_request)
    state.grammar = grammar
    prompt_ids = request.prompt_token_ids[:-answered]
    first_request = SimpleNamespace(
        request_id=request.request_id,
        use_structured_output=True,
        structured_output_request=state,
        prompt_token_ids=prompt_ids,
        all_token_ids=list(prompt_ids),
    )
    for token in request.prompt_token_ids[-answered:]:
        first_request.all_token_ids.append(token)
        if not manager.accept_tokens(first_request, [token]):
            raise ValueError("The answer so far does not follow the grammar.")
    request.structured_output_request.reasoning_ended = state.reasoning_ended
    request.structured_output_request.reasoner = state.reasoner
