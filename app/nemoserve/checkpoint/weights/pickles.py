"""Read a pickle as plain data, without running it.

Nothing that a pickle names is imported or called. Each call that it asks for becomes an inert `Record` instead.
"""

import io
import pickle
import pickletools
import re
from collections import defaultdict
from typing import Any

from nemoserve.errors import CheckpointError
from nemoserve.storage.damage import reporting_damage

Unpickled = Any
"""Whatever a pickle held, with records in place of objects. It is unchecked, so walk it under `reporting_damage`."""

# Even these stay inert. The lists only tell an odd checkpoint from one that was tampered with.
_TRAINING_PACKAGES = frozenset(
    "torch megatron nemo transformer_engine apex lightning pytorch_lightning lightning_fabric omegaconf numpy".split()
)
_STANDARD_PACKAGES = frozenset(
    "collections pathlib typing argparse datetime enum copyreg signal _io io _codecs".split()
)
_EXPECTED_PACKAGES = _TRAINING_PACKAGES | _STANDARD_PACKAGES
_EXPECTED_BUILTINS = frozenset(
    "dict list tuple set frozenset int long float str unicode bytes bytearray object slice".split()
)
# The unpickler allocates as much memory as the argument of one of these says.
_ALLOCATING_OPCODES = ("PUT", "LONG_BINPUT", "FRAME")


def _pattern_of_plain_opcodes() -> re.Pattern[bytes]:
    """Match a run of opcodes that claim no size. A model of many experts has millions, too many to visit one by one."""
    codes_by_length: dict[int, bytes] = defaultdict(bytes)
    for opcode in pickletools.opcodes:
        length = opcode.arg.n if opcode.arg else 0  # It is negative for an argument whose length varies.
        if length >= 0 and opcode.name not in ("STOP", *_ALLOCATING_OPCODES):
            codes_by_length[length] += re.escape(opcode.code.encode("latin-1"))
    alternatives = [b"[%b].{%d}" % (codes, length) for length, codes in sorted(codes_by_length.items())]
    return re.compile(b"(?:%b)++" % b"|".join(alternatives), re.DOTALL)


_PLAIN_OPCODES = _pattern_of_plain_opcodes()


class Record:
    """Stands for an object that a pickle would have made, and keeps what the pickle would have made it from."""

    name = ""  # The class or function that the pickle named, such as `torch.Size`.
    args: tuple[Unpickled, ...] = ()  # What that would have been called with.
    state: Unpickled = None  # Usually the object's attributes, as a dict.

    def __new__(cls, *args: object, **kwargs: object) -> "Record":
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        """Discard an item of a custom mapping. Only training state is kept in those."""

    def extend(self, items: object) -> None:
        """Discard the items of a custom list. Only training state is kept in those."""


class _DictWithAttributes(dict[object, object]):
    """Stands for an `OrderedDict`. Unlike a plain dict it takes attributes, which state dicts have."""


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, source: str) -> None:
        super().__init__(io.BytesIO(data))
        self._source = source

    def find_class(self, module: str, name: str) -> type:
        if module == "collections" and name == "OrderedDict":
            return type(name, (_DictWithAttributes,), {})
        is_expected_builtin = module in ("builtins", "__builtin__") and name in _EXPECTED_BUILTINS
        is_from_expected_package = module.split(".")[0] in _EXPECTED_PACKAGES
        if not is_expected_builtin and not is_from_expected_package:
            raise CheckpointError(
                f"{self._source} holds a pickle that names {module}.{name}, which no checkpoint needs. "
                "It was not run. Do not trust this file; get the checkpoint again from its author."
            )
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: object) -> object:
        """`torch.save` refers to a tensor's bytes by a persistent id, which is kept as it is."""
        return pid


def load_pickle(data: bytes, source: str) -> Unpickled:
    """Read an untrusted pickle. `source` is what to call its file in an error."""
    with reporting_damage(source):
        _check_claimed_sizes(data)
        return _InertUnpickler(data, source).load()


def _check_claimed_sizes(data: bytes) -> None:
    """The unpickler allocates whatever a length or a memo index claims, so this pass checks them all first."""
    stream = io.BytesIO(data)
    while True:
        if plain_run := _PLAIN_OPCODES.match(data, stream.tell()):
            stream.seek(plain_run.end())
        opcode, argument, _ = next(pickletools.genops(stream))  # It raises if a length reaches past the end.
        if opcode.name == "STOP":
            return
        if opcode.name in _ALLOCATING_OPCODES and argument is not None and argument > len(data):
            raise ValueError(f"it claims a size of {argument:,}")
