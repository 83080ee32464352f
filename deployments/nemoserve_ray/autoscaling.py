"""Serve's autoscaling, with defaults for token streams.

Serve scales on the requests that the engines hold plus those that wait in the ingress. Its own defaults, 2 a replica
and 5 at most, are for short calls; an engine batches dozens, and takes a minute to start.
"""

from typing import Any

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.options import sequences_at_once

_TARGET_REQUESTS = {"cuda": 32, "cpu": 8, "neuron": 8}


def autoscaling_config(args: ModelArgs, device: Device) -> dict[str, Any]:
    batch = sequences_at_once(args, device)
    look_back_s = args.autoscaling.look_back_period_s or 10
    defaults = {
        "max_replicas": args.autoscaling.most_replicas,
        # Half a batch, so that the running replicas have room for the load that comes while another starts.
        "target_ongoing_requests": max(1, batch / 2) if "max_num_seqs" in args.engine else _TARGET_REQUESTS[device],
        "look_back_period_s": look_back_s,
        "metrics_interval_s": min(2, look_back_s / 2),
        "upscale_delay_s": 5,
        "downscale_delay_s": 300,
    }
    return defaults | args.autoscaling.model_dump(exclude_none=True)
