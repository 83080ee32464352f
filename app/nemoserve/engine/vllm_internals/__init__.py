"""All use of vLLM's private interfaces. Each module says why vLLM's public ones are not enough.

This is the package to check when the pinned version of vLLM changes.
"""
