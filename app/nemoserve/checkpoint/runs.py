"""Tell from the names in a training run's folder which of its saves are finished, and in what order they came.

Megatron-LM and Bridge write `iter_N`, and then put N into a tracker file. NeMo 1 and 2 name a save after its metrics,
as in `gpt--val_loss=1.9-step=200`, and keep a file `NAME-unfinished` beside it while they write or delete it.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nemoserve.storage.store import Listing

TRACKER_FILE = "latest_checkpointed_iteration.txt"
RANK_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")  # NeMo 1 once kept a file of each save in each.
_ITERATION = re.compile(r"iter_(\d{1,18})")
_RELEASE = "release"  # What the tracker says of weights that were imported, and not trained.
_COUNTERS = ("step", "consumed_samples", "epoch")  # The finest first.
_SAVE_SUFFIXES = (".nemo", ".ckpt")
_AVERAGED = "-EMA"  # A copy of a save whose weights are a moving average.

Position = tuple[int, ...]
"""How far training had come. It is comparable within one run."""


class Save(NamedTuple):
    name: str
    position: Position


def finished_saves(listing: Listing, list_folder: Callable[[str], Listing]) -> list[Save] | None:
    """The finished saves among what a folder holds, newest first, or None if it is not a run's folder."""
    tracker = listing.files.get(TRACKER_FILE)
    if tracker and any(name == _RELEASE or _ITERATION.fullmatch(name) for name in listing.folders):
        return _tracked_saves(listing.folders, tracker.text().strip())
    if any(name.lower().endswith(".nemo") and position_of(name) is None for name in listing.files):
        return None  # NeMo 1 ends a run with such a file, which alone has the config and the tokenizer.
    files = list(listing.files)
    if rank_folders := sorted(filter(RANK_FOLDER.fullmatch, listing.folders)):
        files += list_folder(rank_folders[0]).files
    names = [*listing.folders, *(name for name in files if name.endswith(_SAVE_SUFFIXES))]
    saves = [Save(name, position) for name in names if (position := _position_by_counters(name))]
    if not saves:
        return None
    return _newest_first(
        save
        for save in saves
        if unfinished_marker(save.name) not in listing.files and not _stem(save.name).endswith(_AVERAGED)
    )


def unfinished_marker(name: str) -> str:
    return _stem(name).removesuffix(_AVERAGED) + "-unfinished"


def position_of(name: str) -> Position | None:
    if match := _ITERATION.fullmatch(name):
        return (int(match[1]),)
    return _position_by_counters(name)


def step_in_name(name: str) -> int | None:
    match = _ITERATION.fullmatch(name)
    return int(match[1]) if match else _counter(name, "step")


def _tracked_saves(folders: list[str], latest: str) -> list[Save]:
    """The tracker is empty for a moment while it is written."""
    if latest == _RELEASE and _RELEASE in folders:
        return [Save(_RELEASE, (0,))]
    if not latest.isdecimal():
        return []
    saves = [Save(name, (int(match[1]),)) for name in folders if (match := _ITERATION.fullmatch(name))]
    return _newest_first(save for save in saves if save.position <= (int(latest),))


def _newest_first(saves: Iterable[Save]) -> list[Save]:
    """Of two saves of one step, `NAME` comes before `NAME-last`, which is deleted sooner."""
    return sorted(saves, key=lambda save: (save.position, "-last" not in save.name, save.name), reverse=True)


def _position_by_counters(name: str) -> Position | None:
    counters = [_counter(name, key) for key in _COUNTERS]
    if all(counter is None for counter in counters):
        return None
    return tuple(counter or 0 for counter in counters)


def _counter(name: str, key: str) -> int | None:
    match = re.search(rf"(?:^|[-_]){key}=(\d{{1,18}})", name)
    return int(match[1]) if match else None


def _stem(name: str) -> str:
    return name.removesuffix(".nemo").removesuffix(".ckpt")
