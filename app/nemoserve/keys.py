"""The keys file, which gives each API key a name, the models that it may use, and limits. No error repeats a key."""

import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Self

import yaml
from pydantic import Field, field_validator, model_validator

from nemoserve.config import PositiveCount, parse
from nemoserve.config_hints import pasting_hint
from nemoserve.config_parsing import Section
from nemoserve.errors import ConfigError

MAX_FILE_BYTES = 2**20  # As much as a Kubernetes Secret holds.
_MAX_NAME_LENGTH = 128
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


class KeyRights(Section):
    name: str
    models: tuple[str, ...] = ("*",)  # Models, `model:adapter`s and aliases. In the first two, `*` matches anything.
    requests_per_minute: PositiveCount | None = None
    tokens_per_minute: PositiveCount | None = None
    max_concurrent: PositiveCount | None = None
    min_priority: Annotated[int, Field(gt=-(2**31), lt=2**31)] = 0
    admin: bool = False

    @field_validator("name")
    @classmethod
    def _require_plain_name(cls, name: str) -> str:
        # A colon ends the name in a cache's salt, and brackets mark the callers that have none.
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()) or ":" in name or name.startswith("("):
            raise ValueError(
                f"use up to {_MAX_NAME_LENGTH} characters on one line, with no `:`, and no `(` at the start"
            )
        return name


class KeyEntry(KeyRights):
    key: Annotated[str | None, Field(repr=False)] = None
    sha256: str | None = None

    @property
    def digest(self) -> str:
        return digest_of_key(self.key.encode()) if self.key else str(self.sha256).lower()

    @property
    def rights(self) -> KeyRights:
        return KeyRights(**self.model_dump(include=set(KeyRights.model_fields)))

    @model_validator(mode="before")
    @classmethod
    def _read_blanks(cls, values: object) -> object:
        """Every value comes as text, so that a key of digits stays as it is written."""
        if not isinstance(values, dict):
            raise ValueError("it must have a `name`, and a `key` or its `sha256`")
        if "models" in values and values["models"] in (None, *_YAML_NULLS):
            raise ValueError("`models` is blank. Write [] for none, or leave it out for all")
        return {
            field: value for field, value in values.items() if value not in _YAML_NULLS or field not in cls.model_fields
        }

    @model_validator(mode="after")
    def _require_one_usable_key(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either `key` or `sha256`")
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise ValueError("`key` must be ASCII with no spaces, or no client could send it")
        if self.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            raise ValueError("`sha256` must be 64 hexadecimal digits, as `nemoserve key` prints them")
        return self


class KeysFile(Section):
    keys: list[KeyEntry]

    @model_validator(mode="after")
    def _require_distinct_keys(self) -> Self:
        """Entries may share a name, and then their limits, while one key replaces another."""
        uses = Counter(entry.digest for entry in self.keys)
        if sharers := [entry.name for entry in self.keys if uses[entry.digest] > 1]:
            raise ValueError(f"{' and '.join(sharers)} have the same key")
        rights_by_name: dict[str, KeyRights] = {}
        for entry in self.keys:
            if rights_by_name.setdefault(entry.name, entry.rights) != entry.rights:
                raise ValueError(f"the entries named {entry.name} must differ only in their key")
        return self


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[object, object]:
        """PyYAML would let the last of two `models` win in silence."""
        mapping: dict[object, object] = super().construct_mapping(node, deep)
        if len(mapping) != len(node.value):
            raise yaml.MarkedYAMLError(context_mark=node.start_mark, problem_mark=node.start_mark)
        return mapping


def digest_of_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def read_keys_bytes(path: str) -> bytes | None:
    """None if there is no such file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(
            f"Cannot read the keys file {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def parse_keys(content: bytes, path: str) -> dict[str, KeyRights]:
    """The rights of each key, by its digest."""
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"The keys file {path} has over {MAX_FILE_BYTES:,} bytes. Check that it is the right file.")
    try:
        document = yaml.load(content, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"has a mistake near line {mark.line + 1}" if mark else "is not YAML in UTF-8"
        advice = pasting_hint(content) or ". Check its indentation, and that no field is repeated."
        raise ConfigError(f"The keys file {path} {cause}{advice}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"The keys file {path} must have a list under `keys`. `nemoserve key NAME` prints an entry.")
    try:
        entries = parse(KeysFile, document, "", shows_values=False).keys
    except ConfigError as error:
        raise ConfigError(f"The keys file {path} has a mistake. {error}") from None
    return {entry.digest: entry.rights for entry in entries}
