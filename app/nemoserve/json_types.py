"""The type of a JSON or YAML document whose keys somebody else defines."""

from typing import Any

# Such as a model's `config.json`, the body of an OpenAI request or a Kubernetes object. Where the keys are ours, they
# get a class of their own instead.
JsonObject = dict[str, Any]
