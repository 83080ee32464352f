"""A training config in any of its three dialects, with the user's corrections and a record of what was used."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import yaml

from nemoserve.errors import CheckpointError, ConfigError, did_you_mean

MAX_CONFIG_BYTES = 4 * 2**20
_MAX_NESTING = 100

Dialect = Literal["NeMo 1", "NeMo 2", "Megatron-Bridge"]
T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class Choice:
    """A value that the conversion went by, and where it came from."""

    value: Any
    origin: str


class TrainingConfig:
    def __init__(self, text: str, source: str, overrides: Mapping[str, Any]) -> None:
        document = _load_yaml(text, source)
        self.dialect, model = _model_section(document)
        # The tokenizer and the adapter sit beside the model's section in the newer dialects.
        self._recorded = {key: document.get(key) for key in ("tokenizer", "model_transform", "peft")} | model
        target = {"NeMo 1": model.get("target"), "NeMo 2": document.get("_target_")}.get(
            self.dialect, model.get("_target_")
        )
        self.model_class = target if isinstance(target, str) else ""
        self._overrides = dict(overrides)
        self._asked: set[str] = set()
        self.choices: dict[str, Choice] = {}

    def peek(self, *names: str) -> tuple[str, Any]:
        """The first of several spellings that has a value. A correction wins, whichever spelling it uses."""
        self._asked.update(names)
        for name in names:
            if name in self._overrides:
                return name, self._overrides[name]
        for name in names:
            value: Any = self._recorded
            for part in name.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                return name, value
        return names[0], None

    def get(self, parse: Callable[[Any], T], *names: str, default: D) -> T | D:
        name, value = self.peek(*names)
        if value is None:
            if default is not None or name in self._overrides:
                self.choose(name, default, "override" if name in self._overrides else "default")
            return default
        try:
            parsed = parse(value)
        except (TypeError, ValueError) as error:
            kind = ConfigError if name in self._overrides else CheckpointError
            raise kind(
                f"The setting {name} is {reprlib.repr(value)}, but {error}. Correct it with `--set {name}=VALUE` "
                "or `overrides`."
            ) from None
        return self.choose(name, parsed, "override" if name in self._overrides else "recorded")

    def require(self, parse: Callable[[Any], T], *names: str) -> T:
        value = self.get(parse, *names, default=None)
        if value is None:
            raise CheckpointError(
                f"The training config does not record {names[0]}. Give it with `--set {names[0]}=VALUE` or `overrides`."
            )
        return value

    def choose(self, name: str, value: T, origin: str) -> T:
        self.choices[name] = Choice(value, origin)
        return value

    def refuse_unused_overrides(self, besides: Collection[str] = ()) -> None:
        for name in sorted(self._overrides.keys() - self._asked - set(besides)):
            hint = did_you_mean(name, self._asked) or " `nemoserve inspect` lists the settings that are used."
            raise ConfigError(f"The override {name!r} names no setting that this conversion uses.{hint}")


def _load_yaml(text: str, source: str) -> dict[str, Any]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # The C loader recurses without a limit.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING:
                raise yaml.YAMLError("it is nested too deeply")
        document = yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{source} is not plain YAML: {cause}. Give a sound copy by `--training-config`."
        ) from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{source} holds no settings. Give the training config by `--training-config`.")
    return document


def _model_section(document: dict[str, Any]) -> tuple[Dialect, dict[str, Any]]:
    config, model, hyperparameters = (document.get(key) for key in ("config", "model", "cfg"))
    if isinstance(config, dict) and "_target_" in config:
        return "NeMo 2", config
    if isinstance(model, dict):  # Without a class it is the recipe that a NeMo 1 run was started with.
        return ("Megatron-Bridge" if "_target_" in model else "NeMo 1"), model
    return "NeMo 1", hyperparameters if isinstance(hyperparameters, dict) else document


def count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("it must be a whole number above 0")
    return value


def number(value: Any) -> float:
    try:
        parsed = float(value)  # YAML 1.1 takes `1e-5` for text.
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if isinstance(value, bool) or not 0 < parsed < math.inf:
        raise ValueError("it must be a number above 0")
    return parsed


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false")
    return value


def text(value: Any) -> str:
    """Text, or the name of a function or class. A `_target_` is never imported."""
    value = value.get("_target_") if isinstance(value, dict) else value
    if not isinstance(value, str):
        raise ValueError("it must be text")
    return value


def texts(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("it must be a list of texts")
    return value
