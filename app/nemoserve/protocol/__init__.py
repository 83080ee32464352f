"""What crosses a wire: calls to a replica, the frames of its answer, sampling options and Triton's format.

Nothing here imports vLLM or Ray.
"""
