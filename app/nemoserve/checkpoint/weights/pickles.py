"""Pickles read as data. Nothing that a pickle names is imported or called: each name becomes an inert record."""

import io
import pickle
import pickletools
from typing import Any

from nemoserve.errors import CheckpointError
from nemoserve.storage.damage import reporting_damage

# Even these stay inert. The list only tells an odd checkpoint from one that was tampered with.
_EXPECTED_PACKAGES = frozenset(
    "torch megatron nemo transformer_engine apex lightning pytorch_lightning lightning_fabric omegaconf numpy "
    "collections pathlib typing argparse datetime enum copyreg _io io _codecs".split()
)
_EXPECTED_BUILTINS = frozenset(
    "dict list tuple set frozenset int long float str unicode bytes bytearray object slice".split()
)


class Record:
    """Stands for a call to the global `name`, and keeps the arguments and state that the pickle gave it."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Record":
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Containers of other kinds are training state, so their items are let go."""

    def extend(self, items: Any) -> None:
        """As above."""


class _Mapping(dict[Any, Any]):
    """An `OrderedDict`: unlike a plain dict it takes attributes, which state dicts have."""


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, source: str) -> None:
        super().__init__(io.BytesIO(data))
        self._source = source

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (_Mapping,), {})
        builtin = module in ("builtins", "__builtin__") and name in _EXPECTED_BUILTINS
        if not builtin and module.split(".")[0] not in _EXPECTED_PACKAGES:
            raise CheckpointError(
                f"{self._source} holds a pickle that names {module}.{name}, which no checkpoint needs. "
                "It was not run. Do not trust this file; get the checkpoint again from its author."
            )
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def load_pickle(data: bytes, source: str) -> Any:
    with reporting_damage(source):
        # The unpickler allocates whatever a length or a memo index claims; this pass proves them first.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and argument is not None and argument > len(data):
                raise ValueError(f"it claims a size of {argument:,}")
        return _InertUnpickler(data, source).load()
