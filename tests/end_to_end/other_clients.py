"""Run by the Python of LiteLLM and LangChain: the service's address and a key. Prints their answers as JSON."""

import json
import sys
from typing import Literal

import litellm
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

url, key = sys.argv[1:]
question = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 30,
    "temperature": 0,
}


@tool
def weather(city: Literal["Paris", "Tokyo"]) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


def through_litellm(model, base):
    chunks = litellm.completion(model, api_base=base, api_key=key, stream=True, **question)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def through_langchain(**options):
    chat = ChatOpenAI(model="chat", base_url=f"{url}/v1", api_key=key, temperature=0, max_tokens=60, **options)
    (call,) = chat.bind_tools([weather], tool_choice="weather", strict=True).invoke("Is it warm in Paris?").tool_calls
    return weather.invoke(call).content


answers = {
    "litellm": [
        through_litellm("hosted_vllm/atlas:pirate", f"{url}/v1"),
        through_litellm("anthropic/atlas:pirate", url),
    ],
    "langchain": [through_langchain(), through_langchain(use_responses_api=True)],
}
print(json.dumps(answers))
