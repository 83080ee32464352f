"""`nemoserve status`: ask a running service for its `/status`, and print that as a table."""

import json
from argparse import Namespace
from typing import NamedTuple, TypedDict, cast

from nemoserve.cli.printing import print_table
from nemoserve.cli.service_client import ServiceClient

_HEADINGS = ("MODEL", "PHASE", "REPLICAS", "IN FLIGHT", "QUEUE", "VERSION", "LAST ERROR")


class _AdaptersStatus(TypedDict):
    errors: dict[str, str]  # By the adapter's name.


class _PrefillStatus(TypedDict):
    replicas: dict[str, int]
    last_error: str | None


class _ModelStatus(TypedDict):
    phase: str
    detail: str
    version: str | None
    follow: dict[str, str | None] | None
    replicas: dict[str, int]
    in_flight: int
    queued: int
    adapters: _AdaptersStatus | None
    prefill: _PrefillStatus | None
    resources: object  # Set while the model waits for resources, and then `detail` says which.
    last_error: str | None


class _ServiceStatus(TypedDict):
    """The part of the answer to `/status` that this command reads."""

    models: dict[str, _ModelStatus]
    keys_error: str | None
    stale: bool
    age_s: float


class _Row(NamedTuple):
    model: str
    phase: str
    replicas: str
    in_flight: int
    queued: int
    version: str
    last_error: str


def run(arguments: Namespace) -> None:
    client = ServiceClient(arguments.url)
    status = cast(_ServiceStatus, client.request("GET", "/status"))
    try:
        rows = [_row(name, model) for name, model in status["models"].items()]
    except (AttributeError, LookupError, TypeError) as error:  # Some other server answers with JSON of another shape.
        raise client.not_nemoserve_error(error) from None

    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    if status.get("stale"):
        print(f"warning: Serve's controller does not answer, so this is as it was {status['age_s']:.0f} s ago.")
    if keys_error := status.get("keys_error"):
        print(f"warning: {_on_one_line(keys_error)}")
    print_table([_HEADINGS, *rows])
    for name, model in status["models"].items():
        _print_problems(name, model)


def _row(name: str, model: _ModelStatus) -> _Row:
    replicas = f"{model['replicas']['running']}/{model['replicas']['target']}"
    if prefill := model.get("prefill"):
        replicas += f" +{prefill['replicas']['running']}/{prefill['replicas']['target']} prefill"
    return _Row(
        model=name,
        phase=model["phase"],
        replicas=replicas,
        in_flight=model["in_flight"],
        queued=model["queued"],
        version=model.get("version") or "-",
        last_error=_on_one_line(model["last_error"] or "-"),
    )


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _print_problems(name: str, model: _ModelStatus) -> None:
    """Print what does not fit in the table: the resources that the model lacks, and errors of its run and adapters."""
    if model["resources"]:
        print(f"{name}: {model['detail']}")
    if error := (model.get("follow") or {}).get("error"):
        print_table([(f"{name}:", _on_one_line(error))])
    if (prefill := model.get("prefill")) and prefill["last_error"]:
        print_table([(f"{name}:", _on_one_line(prefill["last_error"]))])
    if model["adapters"]:
        errors = model["adapters"].get("errors", {})
        print_table([(f"{name}:{adapter}", error) for adapter, error in errors.items()])
