"""What every check is given: where the config is to run, and a place to report what it finds."""

from dataclasses import dataclass, field, replace

from nemoserve.config import Device


@dataclass(frozen=True)
class Target:
    """Where the config is to run. That decides what this machine can tell about it."""

    address: str  # The Ray cluster to compare with, or "local".
    for_cluster: bool  # Whether files, packages and hardware differ from this machine's.
    auto_device: Device | None  # What `device: auto` becomes. None leaves it to the installed vLLM.
    starts_here: bool  # Whether `serve run` would start Ray, which then has this process's environment.


@dataclass(frozen=True)
class Findings:
    """What the checks have found. Mistakes are collected, and fail the command. All else is printed at once."""

    prefix: str = ""  # Put before each finding, to name the application that it is about.
    mistakes: list[str] = field(default_factory=list)
    missing_here: list[str] = field(default_factory=list)  # Paths and packages that a cluster may well have.
    skipped: list[str] = field(default_factory=list)

    def about(self, application: str) -> "Findings":
        """Return a view that names the application in each finding, and adds to these same lists."""
        return replace(self, prefix=f"{application}: ")

    def mistake(self, problem: str | Exception) -> None:
        """Report something that would keep the service from starting."""
        self.mistakes.append(f"{self.prefix}{problem}")

    def warn(self, problem: str | Exception) -> None:
        """Report something that looks wrong, but may be meant or may pass."""
        print(f"warning: {self.prefix}{problem}")

    def note(self, text: str) -> None:
        """Report something harmless."""
        print(f"note: {self.prefix}{text}")

    def skip(self, text: str) -> None:
        """Report something that cannot be checked from this machine."""
        self.skipped.append(text)
        print(f"skipped: {self.prefix}{text}")
