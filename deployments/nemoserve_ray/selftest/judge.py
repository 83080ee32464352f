"""Compare a served answer with what the reference model computes.

In 16 bits two tokens may tie, and either choice leads to another answer. So no answer is fixed in advance: each served
token is judged by what the reference makes of the tokens that were served before it.
"""

from collections.abc import Mapping, Sequence

import torch

from nemoserve_ray.selftest import vocabulary
from nemoserve_ray.selftest.reference import ReferenceModel
from nemoserve_ray.selftest.steps import CheckFailedError

# In log probability, for bfloat16. docs/selftest.md has the errors of sound and of broken models.
TOLERANCE = 0.3


def judge_tokens(model: ReferenceModel, prompt: str, answer: str, length: int) -> float:
    """How far, at worst, a token of this greedy answer is from the likeliest one."""
    tokens = vocabulary.tokens_of(answer)
    if len(tokens) != length:
        raise CheckFailedError(f"The answer has {len(tokens)} tokens, not {length}.")
    expected = _log_probabilities(model, prompt, tokens)
    gaps = expected.max(dim=-1).values - expected[range(length), tokens]
    worst = int(gaps.argmax())
    if gaps[worst] > TOLERANCE:
        served, likeliest = (vocabulary.text_of([token]) for token in (tokens[worst], int(expected[worst].argmax())))
        raise CheckFailedError(
            f"Token {worst + 1} is {served!r}, but the reference finds {likeliest!r} likelier by {gaps[worst]:.2f} "
            f"in log probability. Rounding explains at most {TOLERANCE}."
        )
    return float(gaps[worst])


def judge_scores(model: ReferenceModel, prompt: str, answer: str, scores: Sequence[Mapping[str, float]]) -> float:
    """The largest error of `scores`, which hold the log probabilities of some words for each token of the answer."""
    tokens = vocabulary.tokens_of(answer)
    if len(scores) != len(tokens) or not all(scores):
        raise CheckFailedError("Some tokens of the answer came with no log probabilities.")
    expected = _log_probabilities(model, prompt, tokens)
    errors = []
    for position, candidates in enumerate(scores):
        for word, served in candidates.items():
            (token,) = vocabulary.tokens_of(word)
            right = float(expected[position, token])
            if not abs(served - right) <= TOLERANCE:  # A NaN fails too.
                raise CheckFailedError(
                    f"At token {position + 1} the log probability of {word.strip()!r} is {served:.2f}, and the "
                    f"reference has {right:.2f}. Rounding explains a difference of at most {TOLERANCE}."
                )
            errors.append(abs(served - right))
    return max(errors)


def _log_probabilities(model: ReferenceModel, prompt: str, answer: list[int]) -> torch.Tensor:
    """A row for each token of the answer."""
    context = [vocabulary.BOS, *vocabulary.tokens_of(prompt), *answer[:-1]]
    return model.logits(context)[-len(answer) :].log_softmax(dim=-1)
