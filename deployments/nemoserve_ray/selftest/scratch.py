"""The one folder that a run writes to, and the variables that send Ray's and vLLM's own files there too."""

import os
import secrets
from pathlib import Path

_LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes loopback for the node's address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_HAPROXY_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin.sock",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "server-state",
    "EXPORTER_SOCKET_PATH": "exporter.sock",
    "METRICS_SOCKET_PATH": "metrics.sock",
}


def new_path() -> Path:
    """Not under TMPDIR: every node must have the place, and the paths of the sockets in it must be short."""
    return Path(f"/tmp/selftest-{secrets.token_hex(4)}")


def driver_environment(folder: Path, *, local: bool) -> dict[str, str]:
    # A Serve handle that outlives the connection would otherwise start a Ray of its own.
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
    if not local:
        return environment
    if os.environ.get("RAY_AUTH_MODE") != "disabled":
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray would save one in the home folder.
    return environment | _LOCAL_RAY | engine_environment(folder) | {"RAY_TMPDIR": str(folder)}


def engine_environment(folder: Path) -> dict[str, str]:
    caches = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(folder),
        "VLLM_RPC_BASE_PATH": str(folder),
        **{name: str(folder / name.lower()) for name in caches},
    }


def haproxy_environment(folder: Path) -> dict[str, str]:
    return {f"RAY_SERVE_HAPROXY_{name}": str(folder / file) for name, file in _HAPROXY_FILES.items()}
