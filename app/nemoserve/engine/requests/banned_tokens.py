"""The tokens that may not come next."""

from collections.abc import Iterable, Sequence


def banned_tokens(
    prompt: Sequence[int], answer: Sequence[int], ngram_size: int, bad_words: Iterable[Sequence[int]]
) -> set[int]:
    """Those that would repeat an n-gram, the prompt's included, or complete a bad word in the answer."""
    tokens = [*prompt, *answer]
    starts = range(len(tokens) - ngram_size + 1)
    last = tokens[len(starts) :]
    repeats = {tokens[at + len(last)] for at in starts if tokens[at : at + len(last)] == last}
    return repeats | {word[-1] for word in bad_words if list(answer[len(answer) - len(word) + 1 :]) == list(word[:-1])}
