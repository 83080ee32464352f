"""Triton's inference protocol (KServe v2) over HTTP and gRPC, which NeMo's own clients speak."""
