"""Order the turns of a round, so that going first or last favours nothing that is compared."""

from collections.abc import Iterable


def alternating(names: Iterable[str], round_index: int) -> list[str]:
    """Forwards in even rounds, and backwards in odd ones."""
    order = list(names)
    return order[::-1] if round_index % 2 else order


def rotating(names: Iterable[str], round_index: int) -> list[str]:
    """Each round starts one name further on."""
    order = list(names)
    first = round_index % len(order)
    return order[first:] + order[:first]
