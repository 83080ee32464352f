"""Where a config is to run, and what the checks have found in it."""

from dataclasses import dataclass, field, replace

from nemoserve.config import Device


@dataclass(frozen=True)
class Target:
    address: str  # Of a cluster to compare with, or "local".
    for_cluster: bool  # Whether files, packages and hardware differ from this machine's.
    device: Device | None  # What `device: auto` becomes.
    starts_here: bool  # Whether `serve run` would start Ray, which then has this process's environment.


@dataclass(frozen=True)
class Findings:
    """Only a mistake fails the check. All else is printed as it is found."""

    subject: str = ""  # The application that is spoken of.
    mistakes: list[str] = field(default_factory=list)
    missing_here: list[str] = field(default_factory=list)  # Mistakes that a cluster may not have: paths and packages.
    skipped: list[str] = field(default_factory=list)

    def about(self, application: str) -> "Findings":
        """What is found there is added to these same lists."""
        return replace(self, subject=f"{application}: ")

    def mistake(self, text: object) -> None:
        self.mistakes.append(f"{self.subject}{text}")

    def warn(self, text: object) -> None:
        print(f"warning: {self.subject}{text}")

    def note(self, text: str) -> None:
        print(f"note: {self.subject}{text}")

    def skip(self, text: str) -> None:
        self.skipped.append(text)
        print(f"skipped: {self.subject}{text}")
