"""The routes under `/v1` and the other routes of vLLM's OpenAI server: inference, the model list and adapters."""
