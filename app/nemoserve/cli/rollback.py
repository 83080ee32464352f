"""`nemoserve rollback`: have a running service serve a model's previous version, and pin it."""

from argparse import Namespace

from nemoserve.cli.versions import request_and_print


def run(arguments: Namespace) -> None:
    request_and_print(arguments, "POST", "rollback")
