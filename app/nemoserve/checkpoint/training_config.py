"""The settings that a model was trained with, whichever training stack recorded them."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import yaml

from nemoserve.checkpoint.dialects import registry as dialects
from nemoserve.errors import CheckpointError, ConfigError, did_you_mean
from nemoserve.json_types import JsonObject

MAX_CONFIG_BYTES = 4 * 2**20
_MAX_NESTING = 100

Value = TypeVar("Value")
Default = TypeVar("Default")


@dataclass(frozen=True)
class Choice:
    """A value that the conversion went by, and where it came from. `inspect` and the manifest list these."""

    value: object
    origin: str


class RawSetting(NamedTuple):
    """A setting as it was found: under which key, and with what unchecked value. An absent one has the value None."""

    key: str
    value: object


class TrainingConfig:
    """A training config, with the user's overrides laid over it and a record of what was read from it.

    A setting is asked for by name, and `dialects` says under which keys this config may hold it. Where several names
    are given, the first one that has a value counts.
    """

    def __init__(self, text: str, source: str, overrides: Mapping[str, object]) -> None:
        document = _load_yaml(text, source)
        self.stack, model = dialects.recognise(document)
        self.model_class = model.model_class if isinstance(model.model_class, str) else ""
        self.choices: dict[str, Choice] = {}
        self._recorded = dialects.outer_sections(document) | model.settings
        self._overrides = dict(overrides)
        self._keys_looked_up: set[str] = set()

    @property
    def dialect(self) -> str:
        """The name of the training stack that wrote the config."""
        return self.stack.name

    def keys_for(self, *names: str) -> list[str]:
        """List the keys under which this config may hold the named settings, the preferred one first."""
        return [key for name in names for key in dialects.keys_for(name, self.stack)]

    def peek(self, *names: str) -> RawSetting:
        """Look a setting up without checking it or recording a choice. An override wins, whichever key it uses."""
        keys = self.keys_for(*names)
        self._keys_looked_up.update(keys)
        for key in keys:
            if key in self._overrides:
                return RawSetting(key, self._overrides[key])
        for key in keys:
            value = self._recorded_value(key)
            if value is not None:
                return RawSetting(key, value)
        return RawSetting(keys[0], None)

    def get(self, parse: Callable[[object], Value], *names: str, default: Default) -> Value | Default:
        """Read a setting, check it with one of the functions in `setting_types`, and record it as a choice."""
        key, value = self.peek(*names)
        is_overridden = key in self._overrides
        if value is None:
            if is_overridden:
                self.choose(key, default, "override")
            elif default is not None:
                self.choose(key, default, "default")
            return default
        try:
            parsed = parse(value)
        except (TypeError, ValueError) as error:
            error_class = ConfigError if is_overridden else CheckpointError
            raise error_class(
                f"The setting {key} is {reprlib.repr(value)}, but {error}. Correct it with `--set {key}=VALUE` "
                "or `overrides`."
            ) from None
        return self.choose(key, parsed, "override" if is_overridden else "recorded")

    def require(self, parse: Callable[[object], Value], *names: str) -> Value:
        """Read a setting that has no default."""
        value = self.get(parse, *names, default=None)
        if value is None:
            key = self.keys_for(*names)[0]
            raise CheckpointError(
                f"The training config does not record {key}. Give it with `--set {key}=VALUE` or `overrides`."
            )
        return value

    def choose(self, name: str, value: Value, origin: str) -> Value:
        """Record that the conversion goes by this value, and return it."""
        self.choices[name] = Choice(value, origin)
        return value

    def refuse_unused_overrides(self, besides: Collection[str] = ()) -> None:
        """Refuse an override that nothing has looked up, since it is most likely misspelt."""
        unused = self._overrides.keys() - self._keys_looked_up - set(besides)
        if unused:
            key = min(unused)
            hint = did_you_mean(key, self._keys_looked_up) or " `nemoserve inspect` lists the settings that are used."
            raise ConfigError(f"The override {key!r} names no setting that this conversion uses.{hint}")

    def _recorded_value(self, dotted_key: str) -> object:
        value: object = self._recorded
        for key in dotted_key.split("."):
            if not isinstance(value, dict):
                return None
            value = value.get(key)
        return value


def _load_yaml(text: str, source: str) -> JsonObject:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _refuse_deep_nesting(yaml.parse(text, loader))
        document = yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{source} is not plain YAML: {cause}. Give a sound copy by `--training-config`."
        ) from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{source} holds no settings. Give the training config by `--training-config`.")
    return document


def _refuse_deep_nesting(events: Iterable[yaml.Event]) -> None:
    """The C loader recurses without a limit, so the depth is measured before it runs."""
    depth = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_NESTING:
            raise yaml.YAMLError("it is nested too deeply")
