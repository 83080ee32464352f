"""Read `args`, the pickled command line in which Megatron-LM records a run, as a training config."""

import yaml

from nemoserve.checkpoint.weights.per_rank import MEGATRON_RANK_FILE
from nemoserve.checkpoint.weights.pickles import Record, Unpickled
from nemoserve.checkpoint.weights.torch_dist import is_torch_dist, saved_object
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

_COMMON_STATE_FILE = "common.pt"
_COMMON_STATE_KEY = "common_state/shard_0_1"  # From 0.19, the same state is an entry among the weights.
_MAX_NESTING = 2
_MAX_ITEMS = 4096
_MAX_VALUES = 100_000
_MAX_TEXT_LENGTH = 4096


def read_args(files: Tree) -> tuple[str, str] | None:
    """Return the run's `args` as YAML, and the name of the file that holds them. Return None if no file does."""
    file = _file_with_args(files)
    if file is None:
        return None
    content = TorchFile(file).content
    with reporting_damage(file.name):
        state = content[0] if isinstance(content, list) else content
        args = state.get("args")
        if not isinstance(args, Record) or not isinstance(args.state, dict):
            return None
        document = {"args": _PlainCopier().copy_all(args.state)}
        return yaml.dump(document, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)), file.name


def _file_with_args(files: Tree) -> Blob | None:
    if is_torch_dist(files):
        return files.get(_COMMON_STATE_FILE) or saved_object(files, _COMMON_STATE_KEY)
    rank_paths = sorted(path for path in files if MEGATRON_RANK_FILE.fullmatch(path))
    return files[rank_paths[0]] if rank_paths else files.get(_COMMON_STATE_FILE)


class _PlainCopier:
    """Copies unpickled values as plain data. A pickle can refer to one value many times, so the copy is bounded."""

    def __init__(self) -> None:
        self._values_left = _MAX_VALUES

    def copy_all(self, attributes: dict[Unpickled, Unpickled]) -> dict[str, object]:
        return {key: self._copy(value, depth=0) for key, value in attributes.items() if isinstance(key, str)}

    def _copy(self, value: Unpickled, depth: int) -> object:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError("its args are larger than any run's")
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str):
            return value[:_MAX_TEXT_LENGTH]
        if isinstance(value, list | tuple) and depth < _MAX_NESTING and len(value) <= _MAX_ITEMS:
            return [self._copy(item, depth + 1) for item in value]
        # Dtypes, enums and whatever else has no plain form go by the name of their class.
        return str(getattr(value, "name", type(value).__name__))
