"""A program that renders a chat template for some conversations. It reads JSON, and prints a list of texts."""

import json
import resource
import sys
import time

from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_CPU_SECONDS = 5
_MAX_MEMORY_BYTES = 2**29
_MAX_TEXT_LENGTH = 2**20


def _render(template: str, variables: dict[str, object]) -> str:
    """Return empty text for a template that refuses the conversation, or that needs more than Jinja has."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return environment.from_string(template).render(strftime_now=time.strftime, **variables)[:_MAX_TEXT_LENGTH]
    except MemoryError:
        raise
    except Exception:
        return ""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    request = json.load(sys.stdin)
    texts = [
        _render(request["template"], request["variables"] | {"messages": messages})
        for messages in request["conversations"]
    ]
    json.dump(texts, sys.stdout)
