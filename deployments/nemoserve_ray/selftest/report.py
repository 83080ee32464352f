"""What a run found, as lines to paste into a bug report or as JSON."""

import json
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal, TextIO, TypedDict

from nemoserve.versions import installed_versions

Result = Literal["passed", "failed", "skipped"]


class NodeFacts(TypedDict):
    """What a bug report should say of a node."""

    host: str
    versions: dict[str, str | None]
    devices: list[str]


@dataclass(frozen=True)
class Outcome:
    """How one check ended."""

    name: str
    result: Result
    seconds: float
    detail: str


class Report:
    def __init__(self, progress: TextIO) -> None:
        self._progress = progress
        self.outcomes: list[Outcome] = []
        self.layout: dict[str, object] = {}
        self.nodes: dict[str, NodeFacts] = {}  # By Ray's id.

    @property
    def failed(self) -> list[str]:
        return [outcome.name for outcome in self.outcomes if outcome.result == "failed"]

    def has_passed(self, name: str) -> bool:
        return any(outcome.name == name and outcome.result == "passed" for outcome in self.outcomes)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        result = "FAILED" if outcome.result == "failed" else outcome.result
        first_line, _, more = outcome.detail.partition("\n")
        print(f"{result:<8}{outcome.name:<11}{outcome.seconds:6.1f} s  {first_line}", file=self._progress, flush=True)
        if more:
            print(textwrap.indent(more, "    "), file=self._progress, flush=True)

    def summary(self) -> str:
        lines = ["", _listed(installed_versions()), _listed(self.layout)]
        for node in self.nodes.values():
            lines.append(f"node {node['host']}: {_listed(node['versions'])}")
            lines += [f"    {device}" for device in node["devices"]]
        return "\n".join(lines)

    def as_json(self) -> str:
        document = {
            "passed": not self.failed,
            "checks": [asdict(outcome) for outcome in self.outcomes],
            "versions": installed_versions(),
            "layout": self.layout,
            "nodes": list(self.nodes.values()),
        }
        return json.dumps(document, indent=2)


def _listed(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())
