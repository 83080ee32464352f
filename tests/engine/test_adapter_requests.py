import asyncio
import os
import threading

from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import CONFIG_FILE, PROMPT_FILE
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.adapters import AdapterRequests
from nemoserve.protocol.calls import AdapterRef
from tests.support.fake_engine import FakeEngine
from tests.support.references import ATLAS

PATIENCE_S = 10


async def test_a_cold_adapter_on_a_stalled_disk_does_not_block_the_loop(tmp_path):
    base = convert(ATLAS.path, tmp_path / "base")
    (tmp_path / CONFIG_FILE).write_text('{"peft_type": "LORA"}')
    stalled = tmp_path / PROMPT_FILE
    os.mkfifo(stalled)  # Reading it waits for a writer.
    loop_went_on = threading.Event()
    was_blocked = []

    def write_once_the_loop_goes_on():
        was_blocked.append(not loop_went_on.wait(PATIENCE_S))
        stalled.write_text('{"format_version": 1, "chat_template": null, "add_bos": null, "stops": []}')

    adapters = AdapterRequests(FakeEngine(), EngineSpec(base, {"max_loras": 1, "max_cpu_loras": 2}, {}))
    adapter = AdapterRef("model:cold", "version", str(tmp_path), AdapterBase.from_folder(base).fingerprint)
    threading.Thread(target=write_once_the_loop_goes_on).start()
    asyncio.get_running_loop().call_soon(loop_went_on.set)
    async with adapters.prepare(adapter, {}):
        assert was_blocked == [False]
