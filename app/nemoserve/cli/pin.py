"""`nemoserve pin`: hold a model of a running service on one version, or let it follow its run again."""

from argparse import Namespace

from nemoserve.cli.versions import request_and_print, serving_version


def run(arguments: Namespace) -> None:
    if arguments.off:
        request_and_print(arguments, "DELETE", "pin")
    else:
        request_and_print(arguments, "PUT", "pin", {"version": arguments.version or serving_version(arguments)})
