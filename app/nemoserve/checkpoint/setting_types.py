"""The types that a setting can have, as functions to give to `TrainingConfig.get`.

Each returns the value that it is given, checked, or raises a ValueError whose text finishes the sentence "The setting X
is Y, but ...".
"""

import math
from contextlib import suppress
from typing import SupportsFloat


def count(value: object) -> int:
    """Accept a whole number above 0."""
    if type(value) is not int or value < 1:
        raise ValueError("it must be a whole number above 0")
    return value


def number(value: object) -> float:
    """Accept a finite number above 0."""
    parsed = _as_float(value)
    if not 0 < parsed < math.inf:
        raise ValueError("it must be a number above 0")
    return parsed


def signed_number(value: object) -> float:
    """Accept any finite number."""
    parsed = _as_float(value)
    if not math.isfinite(parsed):
        raise ValueError("it must be a number")
    return parsed


def _as_float(value: object) -> float:
    """Return NaN for what is no number. One may come as text, which is what YAML 1.1 takes `1e-5` for."""
    if isinstance(value, SupportsFloat | str | bytes) and not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    return math.nan


def flag(value: object) -> bool:
    """Accept true or false."""
    if not isinstance(value, bool):
        raise ValueError("it must be true or false")
    return value


def text(value: object) -> str:
    """Accept text, or a function or class, which a config records by name as `_target_`. That is never imported."""
    if isinstance(value, dict):
        value = value.get("_target_")
    if not isinstance(value, str):
        raise ValueError("it must be text")
    return value


def texts(value: object) -> list[str]:
    """Accept a list of texts."""
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("it must be a list of texts")
    return value


def number_or_zero(value: object) -> float:
    """Accept a finite number that is not negative."""
    if type(value) in (int, float) and value == 0:
        return 0.0
    return number(value)


def count_or_zero(value: object) -> int:
    """Accept a whole number that is not negative."""
    return 0 if type(value) is int and value == 0 else count(value)


def counts(value: object) -> list[int]:
    """Accept a list of whole numbers that are not negative."""
    if not isinstance(value, list) or not all(type(item) is int and item >= 0 for item in value):
        raise ValueError("it must be a list of whole numbers")
    return value


def frequency(value: object) -> int | list[bool]:
    """Accept Megatron's two ways to pick layers: every how many, or a list with 0 or 1 for each."""
    if isinstance(value, list) and all(item in (0, 1) for item in value):
        return [bool(item) for item in value]
    if type(value) is not int or value < 1:
        raise ValueError("it must be a whole number above 0, or a list with 0 or 1 for each layer")
    return value
