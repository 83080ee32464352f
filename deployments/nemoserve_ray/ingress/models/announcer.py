"""What the terminal says while models start: each change of phase, and then how to send a first request."""

import json
import shlex
from collections.abc import Callable, Mapping

from nemoserve_ray.ingress.models.phases import ModelStatus, Phase
from nemoserve_ray.ingress.models.served_model import ServedModel

_PERCENT_STEP = 10  # A conversion's progress is rounded down to this, so that it takes few lines.


class Announcer:
    """Remembers what it has said, so that it can be asked every second and says only what is new."""

    def __init__(self, say: Callable[[str], None], needs_key: bool = False) -> None:
        self._say = say
        self._needs_key = needs_key
        self._last_lines: dict[str, str] = {}
        self._last_errors: dict[str, str | None] = {}
        self._has_shown_example = False

    def announce(self, models: Mapping[str, ServedModel], url: str) -> None:
        for name in sorted(models):
            self._announce_changes(name, models[name].status)
        if self._has_shown_example:
            return
        example_model = _model_for_example(models)
        if example_model is not None:
            self._has_shown_example = True
            self._say(f"serving at {url}. Try:\n{_example_command(example_model, url, self._needs_key)}")

    def _announce_changes(self, name: str, status: ModelStatus) -> None:
        detail = status.detail
        if status.phase is Phase.CONVERTING:
            percent = int(detail.rstrip("%"))
            detail = f"{percent - percent % _PERCENT_STEP}%"
        line = f"{name}: {status.phase}: {detail}" if detail else f"{name}: {status.phase}"
        if line != self._last_lines.get(name):
            self._say(line)
        error = status.last_error
        if error and error != detail and error != self._last_errors.get(name):
            self._say(f"{name}: {error}")
        self._last_lines[name] = line
        self._last_errors[name] = error


def _model_for_example(models: Mapping[str, ServedModel]) -> str | None:
    """A model that has a replica. Failing that, one that a request would wake, once no other is still on its way."""
    answering = sorted(name for name, model in models.items() if model.can_answer)
    ready = [name for name, model in models.items() if model.status.phase is Phase.READY]
    none_is_pending = all(model.can_answer or model.status.phase is Phase.FAILED for model in models.values())
    if not answering or not (ready or none_is_pending):
        return None
    return next((name for name in answering if name in ready), answering[0])


def _example_command(model: str, url: str, needs_key: bool) -> str:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": model, "messages": [question], "temperature": 0})
    command = shlex.join(["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body])
    if needs_key:
        command += ' -H "Authorization: Bearer $KEY"'  # In double quotes, so that the shell fills in the key.
    return command
