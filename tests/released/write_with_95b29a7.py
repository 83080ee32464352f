"""How `95b29a7.tar.xz` was made. It runs only against that commit's code, and the archive is never made again.

Usage, in a checkout of that commit: python write_with_95b29a7.py EXAMPLES_FOLDER ARCHIVE
"""

import asyncio
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

from nemoserve.conversion.adapters.base import Base
from nemoserve.conversion.adapters.catalog import Catalog
from nemoserve.conversion.adapters.store import AdapterStore
from nemoserve.conversion.adapters.uploads import Uploads
from nemoserve.conversion.planning import Options
from nemoserve.engine.calls import whole_answer
from nemoserve.engine.local import LocalModel

from nemoserve import convert
from nemoserve.batch.journal import open_journal
from nemoserve.batch.models import prepare_batch_model
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import Cache

WORK = Path("/tmp/models")
STORED = ["cache", "memory-cache", "converted", "converted-adapter", "adapter_dir", "batch"]


def write_cache_and_upload():
    cache = Cache(Path("cache"))
    base = Base.from_folder(cache.prepare("atlas.nemo", Options()).folder)
    store = AdapterStore(cache.adapters_folder("atlas", base.fingerprint), base, max_rank=64)
    uploads = Uploads(Catalog(store, {}, str(WORK / "adapter_dir")))
    uploads.write("first", 0, Path("pirate.nemo").read_bytes())
    uploads.commit("first", "pirate")
    Cache(Path("memory-cache")).prepare("atlas.nemo", Options(), storage="memory")


def write_batch_input():
    Path("batch").mkdir()
    with open("batch/in.jsonl", "w") as file:
        for number in range(1, 7):
            model = "atlas" if number % 2 else "atlas:json"
            body = {"model": model, "prompt": f"Question {number}", "temperature": 0, "max_tokens": 8}
            print(json.dumps({"custom_id": f"line-{number}", "url": "/v1/completions", "body": body}), file=file)


async def write_half_a_batch():
    """Lines 4, 1 and 2 get their records, and the command is killed while it writes the next."""
    args = ModelArgs(checkpoint="atlas.nemo", adapters={"json": "json.nemo"}, cache_dir="scratch")
    model = prepare_batch_model("atlas", args, ["json"])
    engine = LocalModel(args)
    await engine.start()
    with open_journal(Path("batch/in.jsonl"), Path("batch/out.jsonl"), restart=False) as journal:
        fingerprints = {"atlas": model.fingerprint_of(None), "atlas:json": model.fingerprint_of("json")}
        journal.require_same_models(fingerprints, dict.fromkeys(fingerprints, 0))
        lines = {line.position: line for line in journal.index.pending()}
        for position in (4, 1, 2, 5):
            line = lines[position]
            record = line.answered(*await whole_answer(engine.ask(line.url, json.loads(line.body), line.adapter)))
            journal.append(record[:40] if position == 5 else record)
    await engine.close()


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    examples, archive_path = (Path(argument).absolute() for argument in sys.argv[1:])
    WORK.mkdir()
    os.chdir(WORK)
    for checkpoint in examples.rglob("*.nemo"):
        shutil.copy(checkpoint, WORK)
    convert("atlas.nemo", "converted")
    convert("json.nemo", "converted-adapter", base="atlas.nemo")
    write_cache_and_upload()
    write_batch_input()
    asyncio.run(write_half_a_batch())
    with tarfile.open(archive_path, "w:xz") as archive:
        for name in STORED:
            archive.add(name, filter=without_owner)
