"""Find the tokens with which a chat template ends the assistant's turn. A tokenizer often does not name them."""

import json
import subprocess
import sys
from pathlib import Path

from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.errors import CheckpointError

# A template that holds one of these need not be run.
_USUAL_END_OF_TURN_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>")
_AFTER_A_TOOL_CALL = ("<|observation|>", "<|call|>")  # In GLM-4.5 and in gpt-oss.
_RENDERER = Path(__file__).with_name("render_template.py")
_ANSWER = "THE ANSWER"
_ONE_EXCHANGE = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _ANSWER}]
# Some templates end a turn only by starting the next one.
_CONVERSATIONS = (_ONE_EXCHANGE, [*_ONE_EXCHANGE, {"role": "user", "content": "How?"}])


def end_of_turn_tokens(prompt: PromptFormat, tokenizer: Tokenizer) -> list[str]:
    template = prompt.chat_template or ""
    usual = [token for token in _USUAL_END_OF_TURN_TOKENS if token in template]
    is_from_fine_tuning = template != tokenizer.chat_template  # Such a format brings its own stops.
    if usual or is_from_fine_tuning:
        return usual
    after_tool_call = [token for token in _AFTER_A_TOOL_CALL if token in template]
    for text in _rendered(template, tokenizer):
        after_answer = text.partition(_ANSWER)[2].lstrip()
        if after_answer:
            special = [token for token, entry in tokenizer.added.items() if entry["special"]]
            following = [token for token in special if token and after_answer.startswith(token)]
            return [max(following, key=len), *after_tool_call] if following else after_tool_call
    return after_tool_call


def _rendered(template: str, tokenizer: Tokenizer) -> list[str]:
    """A template is untrusted code, so it runs in a process of its own, with little time and memory."""
    request = {"template": template, "variables": tokenizer.roles, "conversations": _CONVERSATIONS}
    result = subprocess.run([sys.executable, "-P", _RENDERER], input=json.dumps(request).encode(), capture_output=True)
    if result.returncode != 0:
        raise CheckpointError(
            "The chat template could not be run for a short conversation: it takes too much time or memory. "
            "Give a tokenizer with a sound one by `--tokenizer`."
        )
    return [str(text) for text in json.loads(result.stdout)]
