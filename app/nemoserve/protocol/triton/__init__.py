"""Triton's wire format (the KServe v2 protocol), as NeMo's clients speak it.

A codec (`http_codec`, `grpc_codec`, or `arrays` for PyTriton) reads a request into tensors. `rows` turns those into
prompts with their sampling options, and `replies` turns the answers back into tensors for the codec to write.
"""
