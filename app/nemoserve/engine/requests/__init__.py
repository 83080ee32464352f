"""What happens to a request on its way into vLLM's HTTP handlers, and to the answer on its way out."""
