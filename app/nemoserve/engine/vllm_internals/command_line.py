"""Reads engine options as `vllm serve` reads its command line. Only its parser knows which options there are."""

import json
from argparse import Action, Namespace
from collections.abc import Mapping
from typing import NoReturn

from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from nemoserve.errors import ConfigError, did_you_mean


class _RaisingParser(FlexibleArgumentParser):
    """Raises a ConfigError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"args.engine: {message}.")


def make_parser() -> FlexibleArgumentParser:
    """Returns the parser of `vllm serve`. This raises where vLLM finds no device, as a CUDA build does with no GPU."""
    return make_arg_parser(_RaisingParser())


def parse_options(options: Mapping[str, object]) -> Namespace:
    """Spells the options as a command line and parses that, so that each is read and checked exactly as vLLM does."""
    parser = make_parser()
    words: list[str] = []
    for key, value in options.items():
        words += _option_as_words(key, value, parser._option_string_actions)
    args: Namespace = parser.parse_args(words)
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError, VLLMValidationError) as error:
        raise ConfigError(f"args.engine: {str(error).removeprefix('Error: ').rstrip('.')}.") from None
    return args


def require_known_parsers(args: Namespace) -> None:
    """Refuses an unknown tool or reasoning parser, which vLLM would notice only after it has loaded the model.

    A plugin may add any name, so nothing is refused where one is given.
    """
    if args.enable_auto_tool_choice and not args.tool_parser_plugin:
        _require_one_of("tool_call_parser", args.tool_call_parser, ToolParserManager.list_registered())
    if args.reasoning_parser and not args.reasoning_parser_plugin:
        _require_one_of("reasoning_parser", args.reasoning_parser, ReasoningParserManager.list_registered())


def _require_one_of(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f" It has: {', '.join(known)}."
        raise ConfigError(f"args.engine.{key}: vLLM has no parser {name!r}.{hint}")


def _option_as_words(key: str, value: object, actions_by_flag: Mapping[str, Action]) -> list[str]:
    name = key.replace("_", "-")
    flag = f"--{name}"
    if flag not in actions_by_flag:
        known_keys = [known.removeprefix("--").replace("-", "_") for known in actions_by_flag if known.startswith("--")]
        raise ConfigError(f"args.engine.{key}: `vllm serve` has no such option.{did_you_mean(key, known_keys)}")
    action = actions_by_flag[flag]
    if isinstance(value, bool) and action.nargs == 0:
        if value:
            return [flag]
        negated_flag = f"--no-{name}"
        return [negated_flag] if negated_flag in actions_by_flag else []
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_value_as_word, value)]
    return [f"{flag}={_value_as_word(value)}"]


def _value_as_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)  # YAML reads 2025-01-01 as a date.
