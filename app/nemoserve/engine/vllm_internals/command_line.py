"""Read engine options as `vllm serve` reads its command line. Only its parser knows which options there are."""

import json
from argparse import Namespace
from typing import Any, NoReturn

from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from nemoserve.errors import ConfigError, did_you_mean


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"args.engine: {message}.")


def make_parser() -> Any:
    """It raises where vLLM finds no device, as a CUDA build does with no GPU."""
    return make_arg_parser(_Parser())


def parse_options(options: dict[str, Any]) -> Namespace:
    """Through vLLM's own command line, so that each option is read and checked exactly as it is there."""
    parser = make_parser()
    actions = parser._option_string_actions
    words: list[str] = []
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if flag not in actions:
            known = [name[2:].replace("-", "_") for name in actions if name.startswith("--")]
            raise ConfigError(f"args.engine.{key}: `vllm serve` has no such option.{did_you_mean(key, known)}")
        if isinstance(value, bool) and actions[flag].nargs == 0:
            words += [flag] if value else [negated for negated in [f"--no-{flag[2:]}"] if negated in actions]
        elif isinstance(value, list) and actions[flag].nargs in ("+", "*"):
            words += [flag, *map(_word, value)]
        else:
            words += [f"{flag}={_word(value)}"]
    args: Namespace = parser.parse_args(words)
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError, VLLMValidationError) as error:
        raise ConfigError(f"args.engine: {str(error).removeprefix('Error: ').rstrip('.')}.") from None
    return args


def require_known_parsers(args: Namespace) -> None:
    """vLLM looks these names up only after it has loaded the model. A plugin may add any name."""
    if args.enable_auto_tool_choice and not args.tool_parser_plugin:
        _require_one_of("tool_call_parser", args.tool_call_parser, ToolParserManager.list_registered())
    if args.reasoning_parser and not args.reasoning_parser_plugin:
        _require_one_of("reasoning_parser", args.reasoning_parser, ReasoningParserManager.list_registered())


def _require_one_of(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f" It has: {', '.join(known)}."
        raise ConfigError(f"args.engine.{key}: vLLM has no parser {name!r}.{hint}")


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)  # YAML reads 2025-01-01 as a date.
