"""The Converter's scans, with no Ray around them."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from nemoserve import background, convert
from nemoserve.adapters import catalog
from nemoserve.adapters.views import AdapterState
from nemoserve.config import ModelArgs
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve_ray.ingress.models.adapter_directory import AdapterDirectory
from nemoserve_ray.model import converter as converter_module
from nemoserve_ray.model.initial_conversion import ServableModel
from tests.support.references import LORA, ZARR


@pytest.fixture
async def ingress(tmp_path, monkeypatch):
    """It follows a Converter whose `adapter_dir` is `tmp_path / "adapters"`."""
    monkeypatch.setattr(converter_module.serve, "get_replica_context", lambda: SimpleNamespace(app_name="m"))
    monkeypatch.setattr(converter_module, "ConversionMetrics", lambda name: SimpleNamespace(count=lambda *labels: None))
    for module, delay in [
        (converter_module, "SCAN_INTERVAL_S"),
        (converter_module, "STABLE_AFTER_S"),
        (catalog, "STABLE_AFTER_S"),
    ]:
        monkeypatch.setattr(module, delay, 0.01)
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    (tmp_path / "adapters").mkdir()
    args = ModelArgs(checkpoint=str(ZARR.path), adapter_dir=str(tmp_path / "adapters"))
    converter = object.__new__(converter_module.Converter)
    folder = convert(ZARR.path, tmp_path / "base")
    await converter.__init__(
        args, ServableModel(folder, ModelShape.from_folder(folder), False, None), "build", 64, None
    )
    directory = AdapterDirectory("m", lambda method, *arguments: getattr(converter, method)(*arguments))
    directory.enable(True)
    yield directory
    directory.enable(False)
    converter._scanning.cancel()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def break_down(*arguments):
    raise RuntimeError("a fault of our own")


async def test_scans_go_on_after_their_task_has_failed(ingress, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(converter_module.logger, "handlers", [caplog.handler])
    with monkeypatch.context() as patched:
        patched.setattr(catalog.AdapterCatalog, "views", break_down)
        await until(lambda: "is started again" in caplog.text)
    shutil.copy(LORA.path, tmp_path / "adapters/a.nemo")
    await until(lambda: ingress.status()[AdapterState.READY] == 1)


async def test_a_failing_scan_is_in_the_status_for_as_long_as_it_fails(ingress, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(catalog.AdapterCatalog, "scan", break_down)
        await until(lambda: "a fault of our own" in ingress.status()["errors"].get("*", ""))
    await until(lambda: not ingress.status()["errors"])
