"""Whether vLLM would take what is under `engine`."""

import os
import re
from typing import Any

from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.paths import exists_here
from nemoserve.config import CHECKED_ENGINE_OPTIONS
from nemoserve.errors import ConfigError
from nemoserve.storage.disk import LocalStore

_PLUGINS = ("tool_parser_plugin", "reasoning_parser_plugin")
_BUILT_IN_TEMPLATE = re.compile(r"template_\w+\.jinja")  # vLLM ships some, and looks for them itself.


def check_engine_options(given: dict[str, Any], target: Target, findings: Findings) -> None:
    options = dict(given)
    template = options.get("chat_template")
    if _names_a_template_file(template) and not exists_here("engine.chat_template", str(template), target, findings):
        del options["chat_template"]
    for key in _PLUGINS:
        if _is_missing_file(plugin := str(options.get(key, ""))):
            if target.for_cluster:
                findings.skip(f"args.engine.{key}: {plugin} is not on this machine.")
            else:  # vLLM starts without it, unless the parser that is named is one of the plugin's.
                findings.warn(f"args.engine.{key}: {LocalStore().missing(os.path.abspath(plugin))}")
                del options[key]
    tokens = options.get("max_num_batched_tokens")
    if type(tokens) is int and tokens < options.get("max_num_seqs", 1):
        findings.mistake(f"args.engine.max_num_batched_tokens: {tokens} is below max_num_seqs, which vLLM refuses.")
    if needs_vllm := sorted(options.keys() - CHECKED_ENGINE_OPTIONS):
        _ask_vllm(options, needs_vllm, findings)


def _names_a_template_file(template: object) -> bool:
    """To vLLM, text with no brace and no line break is a path."""
    return isinstance(template, str) and not set(template) & set("{}\n") and not _BUILT_IN_TEMPLATE.fullmatch(template)


def _is_missing_file(plugin: str) -> bool:
    """A plugin may be the name of a module too."""
    return (plugin.endswith(".py") or "/" in plugin) and not os.path.exists(plugin)


def _ask_vllm(options: dict[str, Any], unchecked: list[str], findings: Findings) -> None:
    try:
        from nemoserve.engine.vllm_internals import command_line  # It takes ten seconds or more.

        command_line.make_parser()
    except Exception as error:  # With no GPU or no driver, a CUDA build fails in ways of its own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        findings.skip(f"args.engine: {', '.join(unchecked)}, since vLLM does not load here: {cause}.")
        return
    try:
        command_line.require_known_parsers(command_line.parse_options(options))
    except ConfigError as error:
        findings.mistake(error)
