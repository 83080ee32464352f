"""The Python API: `convert`, `AsyncEngine` and `vLLMExporter`. They run in the caller's process, without Ray."""
