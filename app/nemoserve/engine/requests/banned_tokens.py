"""Which tokens may not come next, under NeMo's `no_repeat_ngram_size` and bad words."""

from collections.abc import Iterable, Sequence


def banned_tokens(
    prompt: Sequence[int], answer: Sequence[int], ngram_size: int, bad_words: Iterable[Sequence[int]]
) -> set[int]:
    """Returns the tokens that would repeat an n-gram, the prompt's included, or complete a bad word in the answer."""
    return _tokens_that_repeat([*prompt, *answer], ngram_size) | _tokens_that_complete(bad_words, answer)


def _tokens_that_repeat(tokens: list[int], ngram_size: int) -> set[int]:
    ngram_starts = range(len(tokens) - ngram_size + 1)
    prefix = tokens[len(ngram_starts) :]  # With the next token, these make the next n-gram.
    return {tokens[start + len(prefix)] for start in ngram_starts if tokens[start : start + len(prefix)] == prefix}


def _tokens_that_complete(words: Iterable[Sequence[int]], answer: Sequence[int]) -> set[int]:
    banned = set()
    for word in words:
        beginning = list(word[:-1])
        end_of_answer = list(answer[len(answer) - len(beginning) :])
        if end_of_answer == beginning:
            banned.add(word[-1])
    return banned
