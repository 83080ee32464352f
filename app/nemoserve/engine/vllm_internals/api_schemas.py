"""Prints vLLM's own OpenAPI document of its inference routes. It needs no model and no device.

The ingress runs it in a process of its own, since importing vLLM takes seconds and a gigabyte.
"""

import json
from importlib import import_module

_ROUTERS = (
    "openai.chat_completion",
    "openai.completion",
    "openai.responses",
    "anthropic",
    "generate.generative_scoring",
    "pooling.classify",
    "pooling.embed",
    "pooling.pooling",
    "pooling.scoring",
    "serve.tokenize",
)


def main() -> None:
    from fastapi import FastAPI

    app = FastAPI()
    for name in _ROUTERS:
        app.include_router(import_module(f"vllm.entrypoints.{name}.api_router").router)
    print("\n" + json.dumps(app.openapi()))  # vLLM logs to the same output, so the reader takes the last line.


if __name__ == "__main__":
    main()
