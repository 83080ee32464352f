"""Read engine options as `vllm serve` reads its command line. Only its parser knows which options there are."""

import json
from argparse import Namespace
from typing import Any, NoReturn

from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from nemoserve.errors import ConfigError, did_you_mean


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"args.engine: {message}.")


def parse_options(options: dict[str, Any]) -> Namespace:
    """Through vLLM's own command line, so that each option is read and checked exactly as it is there."""
    parser = make_arg_parser(_Parser())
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
    validate_parsed_serve_args(args)
    return args


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
