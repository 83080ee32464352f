"""The settings that a model was trained with, whichever training stack recorded them."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import yaml

from nemoserve.checkpoint.dialects import registry as dialects
from nemoserve.errors import CheckpointError, ConfigError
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

    A setting is asked for by name, and the stack says under which keys this config may hold it. Where several names
    are given, the first one that has a value counts.
    """

    def __init__(self, text: str, source: str, overrides: Mapping[str, object]) -> None:
        self.stack, model = dialects.recognise(_load_yaml(text, source), overrides)
        self.model_class = model.model_class if isinstance(model.model_class, str) else ""
        self.model_settings = model.settings
        self.overrides = dict(overrides)
        self.choices: dict[str, Choice] = {}
        self.notes: list[str] = []  # What the user should know about a model that converts all the same.
        self.keys_looked_up: set[str] = set()
        self.passed_over: dict[str, str] = {}  # For each key that cannot matter to this model, the reason.
        self._recorded = {**model.outer_sections, **model.settings}
        self._class_keys = model.class_keys
        self._implied: JsonObject = {}
        self._restated: JsonObject = {}

    @property
    def dialect(self) -> str:
        """The name of the training stack that wrote the config."""
        return self.stack.name

    def keys_for(self, *names: str) -> list[str]:
        """List the keys under which this config may hold the named settings, the preferred one first."""
        return [key for name in names for key in self._class_keys.get(name) or self.stack.keys_for(name)]

    def records(self, key: str) -> bool:
        """Say whether the model's section has this key at all, if only with the value null."""
        return key in self.model_settings

    def peek(self, *names: str) -> RawSetting:
        """Look a setting up without checking it or recording a choice. An override wins, whichever key it uses."""
        keys = self.keys_for(*names)
        override_keys = [*keys, *(key for name in names for key in dialects.spellings_of(name))]
        self.keys_looked_up.update(keys, self.overrides.keys() & override_keys)
        for candidates, values in ((names, self._restated), (override_keys, self.overrides), (names, self._implied)):
            for key in candidates:
                if key in values:
                    return RawSetting(key, values[key])
        stated = [RawSetting(key, value) for key in keys if (value := self.recorded_value(key)) is not None]
        if not stated:
            own_keys = [key for key in keys if key.partition(".")[0] != self.stack.core_section]
            return RawSetting((own_keys or names)[0], None)
        for key, _ in stated[1:]:
            if key not in self.choices:
                self.passed_over.setdefault(key, "another key takes precedence")
        return stated[0]

    def get(self, parse: Callable[[object], Value], *names: str, default: Default) -> Value | Default:
        """Read a setting, check it with one of the functions in `setting_types`, and record it as a choice."""
        key, value = self.peek(*names)
        is_overridden = key in self.overrides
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
        is_implied = key in self._implied or key in self._restated
        origin = "implied" if is_implied else "recorded"
        return self.choose(key, parsed, "override" if is_overridden else origin)

    def require(self, parse: Callable[[object], Value], *names: str) -> Value:
        """Read a setting that has no default."""
        value = self.get(parse, *names, default=None)
        if value is None:
            key = self.peek(*names).key
            raise CheckpointError(
                f"The training config does not record {key}. Give it with `--set {key}=VALUE` or `overrides`."
            )
        return value

    def choose(self, name: str, value: Value, origin: str) -> Value:
        """Record that the conversion goes by this value, and return it."""
        self.choices[name] = Choice(value, origin)
        return value

    def imply(self, name: str, value: object) -> None:
        """Give a setting the value that follows from other keys, or from the model's code. An override still wins."""
        self._implied[name] = value
        self.pass_over(name, because="training did not go by this key")

    def restate(self, name: str, value: object) -> None:
        """Put a setting that has been read, and that the model's code has in a form of its own, into the usual form."""
        self._restated[name] = value

    def pass_over(self, *names: str, because: str) -> None:
        """Record that these settings cannot change this model, whatever their values."""
        for key in (*names, *self.keys_for(*names)):
            self.passed_over.setdefault(key, because)

    def note(self, text: str) -> None:
        """Tell the user of a way in which the converted model may not be what they expect."""
        if text not in self.notes:
            self.notes.append(text)

    def recorded_value(self, dotted_key: str) -> object:
        """The value that training recorded under a key, or None."""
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
