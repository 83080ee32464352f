"""`nemoserve versions`: list the versions of a model in a running service."""

import json
from argparse import Namespace
from urllib.parse import quote

from nemoserve.cli.printing import print_table
from nemoserve.cli.service_client import ServiceClient
from nemoserve.errors import NemoserveError
from nemoserve.json_types import JsonObject

_HEADINGS = ("VERSION", "STEP", "STATE", "CHECKPOINT")


def run(arguments: Namespace) -> None:
    request_and_print(arguments, "GET", "versions")


def request_and_print(arguments: Namespace, method: str, route: str, body: JsonObject | None = None) -> None:
    """Each of a model's routes for versions answers with the list."""
    client = ServiceClient(arguments.url)
    answer = client.request(method, _path(arguments, route), body)
    try:
        rows = [_row(version) for version in answer["data"]]
    except (LookupError, TypeError) as error:
        raise client.not_nemoserve_error(error) from None
    errors = {version["version"]: version["error"] for version in answer["data"] if "error" in version}
    if arguments.json:
        print(json.dumps(answer, indent=2))
    else:
        print_table([_HEADINGS, *rows])
        print_table([(f"{version}:", error) for version, error in errors.items()])
    if body and body["version"] in errors:
        raise NemoserveError(f"The version {body['version']} was refused, so the one before it stays.")


def serving_version(arguments: Namespace) -> str:
    versions = ServiceClient(arguments.url).request("GET", _path(arguments, "versions")).get("data", [])
    serving = [version["version"] for version in versions if version["state"] == "serving"]
    if not serving:
        raise NemoserveError(f"{arguments.model} serves no version yet. See `nemoserve status`.")
    return str(serving[0])


def _path(arguments: Namespace, route: str) -> str:
    return f"/v1/models/{quote(arguments.model, safe='')}/{route}"


def _row(version: JsonObject) -> tuple[object, ...]:
    state = version["state"] + (", pinned" if version["pinned"] else "")
    return version["version"], "-" if version["step"] is None else version["step"], state, version["checkpoint"]
