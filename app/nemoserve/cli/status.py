"""`nemoserve status`: ask a running service for its `/status`, and print that as a table."""

import json
import os
import urllib.request
from argparse import Namespace
from http import HTTPStatus
from http.client import HTTPException
from typing import NamedTuple, TypedDict

from nemoserve.cli.printing import print_table
from nemoserve.errors import NemoserveError

_TIMEOUT_S = 10
_HEADINGS = ("MODEL", "PHASE", "REPLICAS", "IN FLIGHT", "QUEUE", "LAST ERROR")


class _AdaptersStatus(TypedDict):
    errors: dict[str, str]  # By the adapter's name.


class _ModelStatus(TypedDict):
    phase: str
    detail: str
    replicas: dict[str, int]
    in_flight: int
    queued: int
    adapters: _AdaptersStatus | None
    resources: object  # Set while the model waits for resources, and then `detail` says which.
    last_error: str | None


class _ServiceStatus(TypedDict):
    """The part of the answer to `/status` that this command reads."""

    models: dict[str, _ModelStatus]
    stale: bool
    age_s: float


class _Row(NamedTuple):
    model: str
    phase: str
    replicas: str
    in_flight: int
    queued: int
    last_error: str


def run(arguments: Namespace) -> None:
    url = arguments.url.rstrip("/")
    if "://" not in arguments.url:
        url = f"http://{url}"
    try:
        status = _fetch_status(url)
        # Some other server may answer with JSON of another shape, which fails here.
        rows = [_row(name, model) for name, model in status["models"].items()]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED:
            raise NemoserveError(f"{url} wants an API key. Set NEMOSERVE_API_KEYS here to one of its own.") from None
        raise NemoserveError(
            f"No nemoserve answers at {url} ({error}). Start one, or give its address by --url."
        ) from None

    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    if status.get("stale"):
        print(f"warning: Serve's controller does not answer, so this is as it was {status['age_s']:.0f} s ago.")
    print_table([_HEADINGS, *rows])
    for name, model in status["models"].items():
        _print_problems(name, model)


def _fetch_status(url: str) -> _ServiceStatus:
    request = urllib.request.Request(f"{url}/status")
    api_keys = os.environ.get("NEMOSERVE_API_KEYS", "").strip(", ").split(",")
    first_key = api_keys[0].strip()
    if first_key:
        request.add_unredirected_header("Authorization", f"Bearer {first_key}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
        status: _ServiceStatus = json.load(response)
    return status


def _row(name: str, model: _ModelStatus) -> _Row:
    replicas = f"{model['replicas']['running']}/{model['replicas']['target']}"
    return _Row(
        model=name,
        phase=model["phase"],
        replicas=replicas,
        in_flight=model["in_flight"],
        queued=model["queued"],
        last_error=_on_one_line(model["last_error"] or "-"),
    )


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _print_problems(name: str, model: _ModelStatus) -> None:
    """Print what does not fit in the table: the resources that the model lacks, and the errors of its adapters."""
    if model["resources"]:
        print(f"{name}: {model['detail']}")
    if model["adapters"]:
        errors = model["adapters"].get("errors", {})
        print_table([(f"{name}:{adapter}", error) for adapter, error in errors.items()])
