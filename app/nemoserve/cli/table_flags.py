"""The flags that make a batch one over a table, which `batch` and `manifest --batch` share."""

import sys
from argparse import Namespace
from collections.abc import Collection

import yaml

from nemoserve.batch.tables.requests import RowRequests
from nemoserve.errors import ConfigError, did_you_mean

_DEFAULT_COLUMN = "prompt"


def row_requests(arguments: Namespace, models: Collection[str]) -> RowRequests | None:
    """Return None if the input is a file of requests."""
    if arguments.model is None:
        if arguments.column or arguments.request_fields:
            raise ConfigError("--column and --set are for a table. Name the model for its rows by --model.")
        return None
    name = arguments.model.partition(":")[0]
    if name not in models:
        raise ConfigError(
            f"--model: the config has no model {name!r}. It has: {', '.join(models)}.{did_you_mean(name, models)}"
        )
    return RowRequests(arguments.model, arguments.column or _DEFAULT_COLUMN, dict(arguments.request_fields))


def as_flags(requests: RowRequests) -> list[str]:
    """The flags from which `row_requests` gives these again."""
    fields = [f"--set={key}={_as_yaml(value)}" for key, value in requests.settings.items()]
    return [f"--model={requests.model}", f"--column={requests.column}", *fields]


def _as_yaml(value: object) -> str:
    """A value is dumped inside a list, since one by itself would get a mark for the end of the document."""
    return yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize).strip()[1:-1]
