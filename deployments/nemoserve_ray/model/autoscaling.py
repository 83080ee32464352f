"""Serve's autoscaling, with defaults for token streams.

Serve scales on the requests that the engines hold plus those that wait in the ingress. Its own defaults, 2 a replica
and 5 at most, are for short calls; an engine batches dozens, and takes a minute to start.
"""

from nemoserve.config import Autoscaling, Device, IngressArgs, ModelArgs, Prefill
from nemoserve.engine.options import sequences_at_once
from nemoserve.json_types import JsonObject

_TARGET_REQUESTS = {"cuda": 32, "cpu": 8, "neuron": 8}
_TARGET_PROMPT_TOKENS = {"cuda": 16384, "cpu": 4096}
_INGRESS_TARGET_REQUESTS = 512
_MOST_INGRESSES_ON_THE_HEAD = 8
_MOST_INGRESSES = 512


def autoscaling_config(args: ModelArgs, device: Device) -> JsonObject:
    """The `autoscaling_config` of a model's Replica."""
    target: float = _TARGET_REQUESTS[device]
    if "max_num_seqs" in args.engine:
        # Half a batch, so that the running replicas have room for the load that comes while another starts.
        target = max(1, sequences_at_once(args, device) / 2)
    return _with_defaults(args.autoscaling, args.autoscaling.effective_max_replicas, target)


def prefill_autoscaling(prefill: Prefill, device: Device) -> JsonObject:
    """The `autoscaling_config` of a model's Prefiller. What Serve takes for its requests are prompt tokens."""
    target = prefill.target_prompt_tokens or _TARGET_PROMPT_TOKENS[device]
    return _with_defaults(prefill.autoscaling, prefill.autoscaling.effective_max_replicas, target)


def ingress_autoscaling(args: IngressArgs, head_cores: int) -> JsonObject:
    """The `autoscaling_config` of the Ingress."""
    # One replica uses one core at most. On the head, half the cores are left to HAProxy, Ray and the Converters.
    most = min(head_cores // 2, _MOST_INGRESSES_ON_THE_HEAD) if args.on_head else _MOST_INGRESSES
    return _with_defaults(args.autoscaling, max(most, args.autoscaling.min_replicas), _INGRESS_TARGET_REQUESTS)


def _with_defaults(configured: Autoscaling, max_replicas: int, target: float) -> JsonObject:
    look_back_s = configured.look_back_period_s or 10
    defaults = {
        "max_replicas": max_replicas,
        "target_ongoing_requests": target,
        "look_back_period_s": look_back_s,
        "metrics_interval_s": min(2, look_back_s / 2),
        "upscale_delay_s": 5,
        "downscale_delay_s": 300,
    }
    return defaults | configured.model_dump(exclude_none=True)
