"""What the terminal says while models start: each change of phase, and then how to ask."""

import json
import shlex
from collections.abc import Callable, Mapping

from nemoserve_ray.ingress.models.phases import Phase
from nemoserve_ray.ingress.models.served_model import ServedModel


class Announcer:
    def __init__(self, say: Callable[[str], None], needs_key: bool = False) -> None:
        self._say = say
        self._key_flag = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
        self._lines: dict[str, str] = {}
        self._errors: dict[str, str | None] = {}
        self._invited = False

    def announce(self, models: Mapping[str, ServedModel], url: str) -> None:
        for name, model in sorted(models.items()):
            phase, detail, error = model.condition.phase, model.condition.detail, model.condition.last_error
            if phase is Phase.CONVERTING:
                detail = f"{int(detail.rstrip('%')) // 10 * 10}%"
            line = f"{name}: {phase}{f': {detail}' if detail else ''}"
            if line != self._lines.get(name):
                self._say(line)
            if error and error not in (detail, self._errors.get(name)):
                self._say(f"{name}: {error}")
            self._lines[name], self._errors[name] = line, error
        usable = sorted(
            (model.condition.phase is not Phase.READY, name) for name, model in models.items() if model.can_answer
        )
        ready = any(model.condition.phase is Phase.READY for model in models.values())
        settled = all(model.can_answer or model.condition.phase is Phase.FAILED for model in models.values())
        if usable and (ready or settled) and not self._invited:
            self._invited = True
            self._say(_invitation(usable[0][1], url) + self._key_flag)


def _invitation(model: str, url: str) -> str:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": model, "messages": [question], "temperature": 0})
    command = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    return f"serving at {url}. Try:\n{shlex.join(command)}"
