"""Following a training run: which checkpoint becomes a version, which version is served, and which replica swaps next.

It is plain logic. The Converter and the replicas, in `nemoserve_ray.model`, act on it.
"""
