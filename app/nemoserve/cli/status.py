"""`nemoserve status`."""

import json
import os
import urllib.request
from argparse import Namespace
from http.client import HTTPException
from typing import Any

from nemoserve.cli.common import print_table
from nemoserve.errors import NemoserveError


def run(arguments: Namespace) -> None:
    url = arguments.url.rstrip("/") if "://" in arguments.url else f"http://{arguments.url.rstrip('/')}"
    try:
        request = urllib.request.Request(f"{url}/status")
        if key := os.environ.get("NEMOSERVE_API_KEYS", "").strip(", ").split(",")[0].strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=10) as response:
            status = json.load(response)
        rows = [_row(name, model) for name, model in status["models"].items()]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if getattr(error, "code", None) == 401:
            raise NemoserveError(f"{url} wants an API key. Set NEMOSERVE_API_KEYS here to one of its own.") from None
        raise NemoserveError(
            f"No nemoserve answers at {url} ({error}). Start one, or give its address by --url."
        ) from None
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    if status.get("stale"):
        print(f"warning: Serve's controller does not answer, so this is as it was {status['age_s']:.0f} s ago.")
    print_table([("MODEL", "PHASE", "REPLICAS", "IN FLIGHT", "QUEUE", "LAST ERROR"), *rows])
    for name, model in status["models"].items():
        if model["resources"]:
            print(f"{name}: {model['detail']}")
        print_table(
            [(f"{name}:{adapter}", error) for adapter, error in (model["adapters"] or {}).get("errors", {}).items()]
        )


def _row(name: str, model: dict[str, Any]) -> tuple[object, ...]:
    replicas = f"{model['replicas']['running']}/{model['replicas']['target']}"
    return (
        name,
        model["phase"],
        replicas,
        model["in_flight"],
        model["queued"],
        " ".join((model["last_error"] or "-").split()),
    )
