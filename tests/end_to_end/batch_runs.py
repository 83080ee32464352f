"""Run `nemoserve batch` as a user would, and read what it writes."""

import json

import yaml

from tests.support.ray_cluster import BIN, Terminal, alive, wait_for

ON_THE_FAKE_ENGINE = """
import sys
from nemoserve.cli import batch, main
from tests.support.fake_engine import start_fake

run_job = batch.run_job
batch.run_job = lambda journal, models, address: run_job(journal, models, address, start_fake)
sys.exit(main.main())
"""


class Batch(Terminal):
    """A batch's files in `folder`. Each request is a URL and a body, and each model is given by its `args`."""

    program = (BIN / "nemoserve",)

    def __init__(self, folder, requests, **models):
        super().__init__()
        self.folder = folder
        self.output = folder / "out.jsonl"
        self.files = [folder / "in.jsonl", self.output]
        lines = [{"custom_id": f"id-{n}", "url": url, "body": body} for n, (url, body) in enumerate(requests)]
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        entry = {"import_path": "nemoserve_ray:build_model", "route_prefix": None}
        applications = [entry | {"name": name, "args": args} for name, args in models.items()]
        (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))

    def begin(self, *flags, **environment):
        files = [*self.files, "--config", self.folder / "config.yaml"]
        environment = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'} | environment
        self.start([*self.program, "batch", *files, *flags], self.folder, **environment)

    def records_written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for_more_records_than(self, count):
        wait_for(lambda: self.records_written() > count or not alive(self.process))
        assert alive(self.process), self.printed

    def exit_status(self):
        """Wait for the command to end."""
        try:
            wait_for(lambda: not alive(self.process), lambda: self.printed)
        finally:
            self.interrupt()
        return self.process.wait()

    def results(self):
        """Wait for the command to succeed, and return the records of its output."""
        assert self.exit_status() == 0, self.printed
        return [json.loads(line) for line in self.output.read_text().splitlines()]


class FakeEngineBatch(Batch):
    program = (BIN / "python", "-c", ON_THE_FAKE_ENGINE)
