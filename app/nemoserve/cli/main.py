"""The entry point of the `nemoserve` command: it runs one subcommand, and turns the outcome into an exit status.

A subcommand's module is imported only when it runs, so that `--help` answers at once.
"""

import os
import select
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from nemoserve.cli.flags import build_parser
from nemoserve.cli.printing import printing_warnings
from nemoserve.errors import NemoserveError
from nemoserve.versions import require_pinned_versions

# Another release of Ray or vLLM could break these commands' modules as they are imported.
_COMMANDS_THAT_NEED_PINNED_VERSIONS = ("check", "serve", "deploy-triton", "batch")
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
# A shell reports a command that a signal ended as 128 plus the signal's number.
_EXIT_ON_INTERRUPT = 128 + signal.SIGINT
_EXIT_ON_CLOSED_PIPE = 128 + signal.SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or else this process's own, and return the exit status."""
    if isinstance(sys.stdout, TextIOWrapper):  # A model's name may have letters that the locale lacks.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        try:
            return _run_command(build_parser().parse_args(argv))
        finally:
            print(end="", flush=True)  # Otherwise a closed pipe would be noticed only as Python exits.
    except BrokenPipeError:
        closed_outputs = _closed_outputs()
        if not closed_outputs:
            raise  # It was some other pipe, which is a real fault.
        for descriptor in closed_outputs:  # What is still buffered is discarded.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return _EXIT_ON_CLOSED_PIPE


def _run_command(arguments: Namespace) -> int:
    module_name = arguments.command.replace("-", "_")
    try:
        if arguments.command in _COMMANDS_THAT_NEED_PINNED_VERSIONS:
            require_pinned_versions()
        with printing_warnings():
            import_module(f"nemoserve.cli.{module_name}").run(arguments)
    except NemoserveError as error:
        print(f"nemoserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_ON_INTERRUPT
    return 0


def _closed_outputs() -> list[int]:
    """Return the descriptors of stdout and stderr whose reader has left, as `head` does once it has enough."""
    poller = select.poll()
    for descriptor in (_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    return [descriptor for descriptor, _ in poller.poll(0)]
