"""Runs one model on vLLM: the engine's options, its requests, its adapters and its health.

A Ray replica, a batch worker and the Python API all use this package, so a model behaves the same in each.
"""
