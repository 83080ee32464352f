"""A batch's progress. The output is the record of what is done, and `OUTPUT.progress` says what it was made from."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from blake3 import blake3

from nemoserve.batch.formats import InputJudge, refusal
from nemoserve.batch.index import Index
from nemoserve.batch.lines import Line, position_of, read_lines
from nemoserve.conversion.writing import durable_file, writing_to
from nemoserve.errors import ConfigError, OutputError
from nemoserve.storage.addresses import is_address

FORMAT_VERSION = 1
_START_OVER = "Choose another output, or add --restart to discard this one."


class Journal:
    def __init__(self, output: Path, index: Index, state: dict[str, Any]) -> None:
        self.index = index
        self._output = output
        self._state = state

    def require_same_models(self, fingerprints: Mapping[str, str], answered: Mapping[str, int]) -> None:
        """By the names that lines use. One that has answered nothing yet may change freely."""
        for name, fingerprint in fingerprints.items():
            if answered[name] and self._state["models"].get(name) != fingerprint:
                raise OutputError(
                    f"The model {name!r} or its settings have changed since it gave {answered[name]} of the records in "
                    f"{self._output}. {_START_OVER}"
                )
        self._state["models"] = dict(fingerprints)
        self._save()

    def append(self, records: bytes) -> None:
        with writing_to(self._output.parent), open(self._output, "ab") as file:
            file.write(records)

    def read_records(self) -> None:
        """Bring the index up to date with the output, and cut off what a kill left of a last record."""
        with writing_to(self._output.parent), open(self._output, "a+b") as file:
            file.seek(0)
            self.index.add_records(self._whole_records(file))

    def _whole_records(self, file: IO[bytes]) -> Iterator[tuple[int, int, int]]:
        start, lines = 0, self.index.count("lines")
        for record in file:
            if 1 <= (position := position_of(record) or 0) <= lines:
                yield position, start, len(record)
            elif record.endswith(b"\n") and record.strip() and b"\0" not in record:  # A power cut may leave zeros.
                raise OutputError(f"{self._output} has a line that this batch did not write. {_START_OVER}")
            elif not record.endswith(b"\n"):
                file.truncate(start)
            start += len(record)

    def finish(self) -> int:
        """Put the records in the order of the input. Returns how many of them are errors."""
        self.read_records()
        errors, draft = 0, _beside(self._output, "sorting")
        with writing_to(self._output.parent), open(self._output, "rb") as unsorted:
            with open(draft, "wb") as file:
                for start, size in self.index.records():
                    file.write(record := os.pread(unsorted.fileno(), size, start))
                    errors += not record.endswith(b'"error":null}\n')
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self._output)
        return errors

    def _save(self) -> None:
        with writing_to(self._output.parent):
            with durable_file(draft := _beside(self._output, "progress.new")) as write:
                write(json.dumps(self._state, indent=2).encode())
            draft.rename(_beside(self._output, "progress"))


@contextmanager
def open_journal(source: Path, output: Path, *, restart: bool) -> Iterator[Journal]:
    for path in (source, output):
        if is_address(str(path)):
            raise ConfigError(f"{path} is not a local file. A batch reads and writes only those: copy or mount it.")
    output = output.resolve()
    if output == source.resolve() or (output.exists() and not output.is_file()):
        raise OutputError(f"{output} is the input, or not a plain file. Choose another output.")
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(open(source, "rb"))
        except OSError as error:
            raise ConfigError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
        with writing_to(output.parent):
            cleanup.enter_context(_alone(output))
            index = cleanup.enter_context(closing(Index(_beside(output, "index"))))
            state = {"format_version": FORMAT_VERSION, "input": _index_input(source, file, index), "models": {}}
            if restart:
                output.unlink(missing_ok=True)
            elif output.exists() and output.stat().st_size:
                state = _earlier_state(source, output, state)
        journal = Journal(output, index, state)
        journal.read_records()
        yield journal


@contextmanager
def _alone(output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(path := _beside(output, "lock"), "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"Another batch is writing to {output}. Wait for it, or choose another output.") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _index_input(source: Path, file: IO[bytes], index: Index) -> str:
    """Returns a digest of the lines, which saving the file with other line ends does not change."""
    digest, judge = blake3(), InputJudge()

    def lines() -> Iterator[Line]:
        for line, text in read_lines(file):
            judge.see(line, text)
            if line.position == 1 and (objection := judge.objection_to_start()):
                raise ConfigError(refusal(str(source), objection))
            digest.update(text + b"\n")
            yield line

    index.add_lines(lines())
    if objection := judge.objection():
        raise ConfigError(refusal(str(source), objection))
    return digest.hexdigest()


def _earlier_state(source: Path, output: Path, fresh: dict[str, Any]) -> dict[str, Any]:
    try:
        state = dict(json.loads(_beside(output, "progress").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise OutputError(f"{output} exists, and no batch's progress lies beside it. {_START_OVER}") from None
    if state.get("format_version") != FORMAT_VERSION:
        raise OutputError(f"The progress of {output} has the version {state.get('format_version')}. Upgrade nemoserve.")
    if state["input"] != fresh["input"]:
        raise OutputError(f"{source} has changed since {output} was begun. {_START_OVER}")
    return state


def _beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")
