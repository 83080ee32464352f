"""What the engines of a model with `prefill` need, and which models cannot have it."""

import ipaddress
import random
import socket
from dataclasses import replace
from importlib.util import find_spec

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.model_kind import is_run_as_pooling
from nemoserve.engine.options import EngineSpec, Split
from nemoserve.engine.sizing.layer_memory import CacheKind
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import ConfigError, EngineStartError

# Above Ray's workers and below Serve's. An ephemeral port could be taken during the engine's start.
SIDE_CHANNEL_PORTS = range(20_000, 30_000)

_CONNECTOR_MODULE = "nemoserve.engine.vllm_internals.kv_connector"  # vLLM loads it in its own processes.
_LEASE_S = 24 * 3600  # A decoder would not know that a lease had run out, so we release the blocks ourselves.


def require_nixl() -> None:
    if find_spec("nixl") is None:
        raise ConfigError(
            "args.prefill: it needs NIXL. In nemoserve's folder on each node, run `pip install '.[prefill]'`."
        )


def require_splittable(args: ModelArgs, device: Device, shape: ModelShape | None, *, is_pooling: bool) -> None:
    """Raises unless the blocks of this model's prefillers are known to suit its decoders."""
    if device == "neuron":
        raise ConfigError("args.prefill: the Neuron plugin has no NIXL connector. Remove it, or use cuda.")
    if is_pooling or is_run_as_pooling(args.engine):
        raise ConfigError("args.prefill: the model generates no text, so it has nothing to decode. Remove it.")
    if shape is None:
        return
    if shape.memory and any(CacheKind.RECURRENT in layer for layer in shape.memory.layers):
        raise ConfigError("args.prefill: it moves the keys and values of attention, and no recurrent state. Remove it.")
    workers = args.for_prefillers().tensor_parallel_size
    if workers != args.tensor_parallel_size and (problem := shape.why_not_split_among(workers)):
        raise ConfigError(f"args.prefill.tensor_parallel_size: {problem}")


def split_spec(spec: EngineSpec, split: Split) -> EngineSpec:
    """The spec of a decoder or of a prefiller."""
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": _CONNECTOR_MODULE,
        "kv_role": "kv_producer" if split.is_prefiller else "kv_consumer",
        "kv_buffer_device": spec.device,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"kv_lease_duration": _LEASE_S},
    }
    return replace(spec, split=split, options=spec.options | {"kv_transfer_config": transfer})


def listening_at(spec: EngineSpec, host: str) -> EngineSpec:
    """The spec with the addresses of the connector on this node."""
    environment = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(_free_port(host))}
    if ipaddress.ip_address(host).is_loopback:
        environment["UCX_NET_DEVICES"] = "lo"  # It would listen on every interface.
    return replace(spec, environment=spec.environment | environment)


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in random.sample(SIDE_CHANNEL_PORTS, 100):
        try:
            with socket.create_server((host, port), family=family):
                return port
        except OSError:
            continue
    raise EngineStartError(f"No port from {SIDE_CHANNEL_PORTS[0]} to {SIDE_CHANNEL_PORTS[-1]} is free on {host}.")
