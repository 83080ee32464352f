"""The prompt formats that NeMo 1's fine-tuning records under `data`, restated as Jinja chat templates."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from nemoserve.checkpoint.training_config import TrainingConfig, flag, text, texts
from nemoserve.errors import UnsupportedError

_CHAT_MARKERS = {
    "system_turn_start": "<extra_id_0>",
    "turn_start": "<extra_id_1>",
    "end_of_name": "\n",
    "end_of_turn": "\n",
}

# The system turn is there even when it is empty.
_CHAT_TEMPLATE = """\
{%- set has_system = messages[0]['role'] in ('system', 'developer') -%}
{{- system_turn_start + 'System' + end_of_name + (messages[0]['content'] if has_system else '') + end_of_turn -}}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message['role'] not in ('user', 'assistant') -%}
    {{- raise_exception('This model was trained on one system message, then user and assistant turns only.') -}}
  {%- endif -%}
  {{- turn_start + message['role'].capitalize() + end_of_name + (message['content'] or '') + end_of_turn -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- turn_start + 'Assistant' + end_of_name -}}{%- endif -%}
"""
_INSTRUCTION_TEMPLATE = """\
{%- if messages | length != 1 or messages[0]['role'] != 'user' -%}
  {{- raise_exception('This model was trained on single prompts. Send exactly one user message.') -}}
{%- endif -%}
{{- (bos_token if add_bos else '') + before + messages[0]['content'] + after -}}
"""


@dataclass(frozen=True)
class PromptFormat:
    """What fine-tuning recorded. None leaves the choice to the tokenizer and the family."""

    chat_template: str | None = None
    add_bos: bool | None = None
    stops: tuple[str, ...] = ()

    FORMAT_VERSION: ClassVar[int] = 1

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "PromptFormat":
        if (version := fields["format_version"]) != cls.FORMAT_VERSION:
            raise UnsupportedError(f"The adapter's prompt format has version {version}. Upgrade nemoserve to read it.")
        template, add_bos = fields["chat_template"], fields["add_bos"]
        return cls(
            template and text(template), None if add_bos is None else flag(add_bos), tuple(texts(fields["stops"]))
        )


def read_prompt_format(settings: TrainingConfig, *, spell_bos: bool = True) -> PromptFormat:
    if settings.get(flag, "data.chat", default=None):
        markers = {
            name: settings.get(text, f"data.chat_prompt_tokens.{name}", default=default)
            for name, default in _CHAT_MARKERS.items()
        }
        # An answer ends where the next turn starts; such a model never learned EOS. Its dataset ignores `add_bos`.
        stops = (markers["end_of_turn"] + markers["turn_start"], markers["turn_start"])
        return PromptFormat(_with_constants(_CHAT_TEMPLATE, markers), add_bos=False, stops=tuple(filter(None, stops)))

    template = settings.get(text, "data.train_ds.prompt_template", default=None)
    add_bos = settings.get(flag, "add_bos", "data.train_ds.add_bos", default=None if template is None else False)
    label = settings.get(text, "data.train_ds.label_key", default=None) or "output"
    prompt, has_label, _ = (template or "").replace("\\n", "\n").partition(f"{{{label}}}")
    around = re.split(r"\{[^{}]+\}", prompt)
    if not has_label or len(around) != 2:  # A message cannot fill several fields; completions still work.
        return PromptFormat(add_bos=add_bos)
    # The space before the label belongs to the answer's first token.
    constants = {"before": around[0], "after": around[1].rstrip(" "), "add_bos": bool(add_bos and spell_bos)}
    return PromptFormat(_with_constants(_INSTRUCTION_TEMPLATE, constants), add_bos)


def _with_constants(template: str, constants: dict[str, str] | dict[str, object]) -> str:
    """Recorded text enters as string literals, so none of it is read as Jinja."""
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in constants.items()]
    return "".join(lines) + template
