"""Validate a mapping that a user wrote against its schema, and word each mistake for that user."""

import re
import reprlib
from typing import ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from nemoserve.config_hints import likely_meant, our_name_for
from nemoserve.errors import ConfigError

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class Section(BaseModel):
    """A mapping in the config. An unknown key is a mistake, and a key whose value is `null` gets its default."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    advice_on_foreign_keys: ClassVar[str] = ""  # For a key that is neither one of ours nor a synonym of one.

    @classmethod
    def advice_on_misplaced_key(cls, key: str) -> str | None:
        """Where a key belongs that is right in some other part of the config."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        # An unknown key stays even if it is null, so that it is reported.
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


def parse(schema: type[SchemaT], values: object, path: str = "args", *, shows_values: bool = True) -> SchemaT:
    """Validate `values`, which lie at `path` in the config.

    The ConfigError has a line for each mistake, with its key's path and the nearest right spelling.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # Unknown keys are reported alone, since a misspelt required key is one mistake and not two.
        unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        messages = [_problem_message(schema, problem, path, shows_values) for problem in unknown_keys or problems]
        raise ConfigError("\n".join(messages)) from None


def _problem_message(schema: type[BaseModel], problem: ErrorDetails, root_path: str, shows_values: bool) -> str:
    """Word one of pydantic's errors for the user."""
    kind = problem["type"]
    location = problem["loc"]
    path = _key_path(root_path, location)
    if kind == "extra_forbidden":
        return unknown_key_message(path, str(location[-1]), _schema_at(schema, location[:-1]))
    if kind == "missing":
        return f"{path}: this key is required."

    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must").rstrip(".")
    value = problem["input"]
    names_the_wrong_part = kind == "value_error" and isinstance(value, dict | list)
    if names_the_wrong_part or not shows_values:
        return f"{path or 'config'}: {cause}."
    choices = []
    if kind == "literal_error":  # pydantic lists them as "'a', 'b' or 'c'".
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
    return f"{path}: {cause}, not {reprlib.repr(value)}.{likely_meant(str(value), choices)}"


def _key_path(root_path: str, location: tuple[int | str, ...]) -> str:
    """Write pydantic's location as a path, such as `applications[1].name`."""
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in location]
    return (root_path + "".join(steps)).lstrip(".")


def unknown_key_message(path: str, key: str, schema: type[BaseModel]) -> str:
    """Say that `schema` has no such key, and what the user probably meant: another place, or another spelling."""
    known_keys = list(schema.model_fields)
    hint = likely_meant(key, known_keys) or f" The keys here are: {', '.join(known_keys) or 'none'}."
    meant_key = our_name_for(key) if issubclass(schema, Section) else key  # The other schemas are Ray's.
    if meant_key in known_keys:
        return f"{path}: unknown key.{hint}"
    if advice := _where_key_belongs(meant_key, schema):
        return f"{path}: unknown key. {advice}"
    last_resort = schema.advice_on_foreign_keys if issubclass(schema, Section) else ""
    return f"{path}: unknown key.{hint} {last_resort}".rstrip()


def _where_key_belongs(key: str, schema: type[BaseModel]) -> str | None:
    """Return advice for a key that is spelled right, but belongs in another mapping."""
    for section_name in schema.model_fields:
        section = section_schema(schema, section_name)
        if section and key in section.model_fields:
            return f"Move it under `{section_name}`."
    return schema.advice_on_misplaced_key(key) if issubclass(schema, Section) else None


def section_schema(schema: type[BaseModel], key: str) -> type[BaseModel] | None:
    """Return the schema of the mapping under `key`, or of the mappings in the list there. None if there is none."""
    if key not in schema.model_fields:
        return None
    annotation = schema.model_fields[key].annotation
    for candidate in (annotation, *get_args(annotation)):  # The arguments cover `list[X]` and `X | None`.
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _schema_at(schema: type[BaseModel], location: tuple[int | str, ...]) -> type[BaseModel]:
    for step in location:
        schema = section_schema(schema, str(step)) or schema  # An index into a list leaves the schema as it is.
    return schema
