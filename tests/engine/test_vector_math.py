"""The way round a race in MKL, which a worker takes as it is imported."""

import runpy

import torch


def test_a_worker_takes_its_first_sine_and_cosine_on_one_thread():
    """The race itself is too rare to wait for. PyTorch gives a single number to a single thread."""
    with torch.profiler.profile(record_shapes=True) as profile:
        runpy.run_module("nemoserve.engine.vllm_internals.worker")
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["aten::cos"] == [[1]]
    assert shapes["aten::sin"] == [[1]]
