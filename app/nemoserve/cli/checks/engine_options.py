"""Check that vLLM would accept the options under a model's `engine`."""

import os
import re

from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.paths import check_path_exists
from nemoserve.config import CHECKED_ENGINE_OPTIONS
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.storage.disk import LocalStore

_PLUGIN_OPTIONS = ("tool_parser_plugin", "reasoning_parser_plugin")
_BUILT_IN_TEMPLATE = re.compile(r"template_\w+\.jinja")  # vLLM ships some, and looks for them itself.


def check_engine_options(engine_options: JsonObject, target: Target, findings: Findings) -> None:
    """Check the options. vLLM is slow to import, so it is asked only if some need more than nemoserve's own checks."""
    options = dict(engine_options)
    # An option whose file is reported as missing is taken out, so that vLLM does not report it again.
    if not _check_chat_template(options.get("chat_template"), target, findings):
        del options["chat_template"]
    for key in _PLUGIN_OPTIONS:
        plugin = str(options.get(key, ""))
        if not _is_missing_plugin_file(plugin):
            continue
        if target.for_cluster:
            findings.skip(f"args.engine.{key}: {plugin} is not on this machine.")
        else:  # vLLM starts without it, unless the parser that is named is one of the plugin's.
            findings.warn(f"args.engine.{key}: {LocalStore().missing(os.path.abspath(plugin))}")
            del options[key]

    batched_tokens = options.get("max_num_batched_tokens")
    if type(batched_tokens) is int and batched_tokens < options.get("max_num_seqs", 1):
        findings.mistake(
            f"args.engine.max_num_batched_tokens: {batched_tokens} is below max_num_seqs, which vLLM refuses."
        )

    unchecked_keys = sorted(options.keys() - CHECKED_ENGINE_OPTIONS)
    if unchecked_keys:
        _check_with_vllm(options, unchecked_keys, findings)


def _check_chat_template(template: object, target: Target, findings: Findings) -> bool:
    """Return False, after reporting it, if the template names a file that cannot be read here."""
    if not isinstance(template, str) or _BUILT_IN_TEMPLATE.fullmatch(template):
        return True
    if any(character in template for character in "{}\n"):  # To vLLM, only text with none of these is a path.
        return True
    return check_path_exists("engine.chat_template", template, target, findings)


def _is_missing_plugin_file(plugin: str) -> bool:
    is_path = plugin.endswith(".py") or "/" in plugin  # A plugin may be the name of a module too.
    return is_path and not os.path.exists(plugin)


def _check_with_vllm(options: JsonObject, unchecked_keys: list[str], findings: Findings) -> None:
    try:
        from nemoserve.engine.vllm_internals import command_line  # It takes ten seconds or more.

        command_line.make_parser()
    except Exception as error:  # With no GPU or no driver, a CUDA build fails in ways of its own.
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        findings.skip(f"args.engine: {', '.join(unchecked_keys)}, since vLLM does not load here: {first_line}.")
        return
    try:
        command_line.require_known_parsers(command_line.parse_options(options))
    except ConfigError as error:
        findings.mistake(error)
