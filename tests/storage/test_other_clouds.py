"""The code that the other tests run against S3, against emulators of Google's and Azure's stores."""

import json
import random
import shutil
import socket
import subprocess
import sys

import fsspec
import pytest

from nemoserve import convert
from nemoserve.config import ModelArgs
from nemoserve.conversion.bucket_cache import BucketCache
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import ConfigError
from nemoserve.storage.blobs import memory_blob
from nemoserve.storage.buckets import RemoteStore
from nemoserve.storage.node_cache import NodeCache
from nemoserve.storage.sealed_folders import upload_sealed
from tests.adapters.service import Service
from tests.batch.test_tables import ANSWERED, CLEAN_CSV, run
from tests.support.programs import require
from tests.support.ray_cluster import free_port, wait_for
from tests.support.references import LORA, TRAINED, ZARR, contents, run_cli

AZURE_KEY = "bmVtb3NlcnZl"  # Any text in base64.


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def gcs_emulator(port, patch):
    patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # The emulator has no gRPC.
    for scheme in ("gs", "gcs"):  # Or the client would ask a metadata server for credentials.
        patch.setitem(fsspec.config.conf, scheme, {"token": "anon", "project": "test"})
    flags = ["--host", "127.0.0.1", "--port", str(port), "--in-memory", "--quiet"]
    return [sys.executable, "-m", "gcp_storage_emulator", "start", *flags]


def azure_emulator(port, patch):
    require(shutil.which("azurite-blob"), "Azurite, which `make test-all` installs")
    patch.setenv("AZURITE_ACCOUNTS", f"test:{AZURE_KEY}")
    endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/test"
    connection = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={AZURE_KEY};{endpoint}"
    patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    flags = ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    return ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]


@pytest.fixture(scope="module", params=["gs", pytest.param("az", marks=pytest.mark.slow)])
def bucket(request, tmp_path_factory):
    """The address of an empty bucket."""
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        command = {"gs": gcs_emulator, "az": azure_emulator}[request.param](port, patch)
        with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("emulator")) as emulator:
            try:
                wait_for(lambda: listens(port) or emulator.poll() is not None)
                fsspec.filesystem(request.param).mkdir("models")
                yield f"{request.param}://models"
            finally:
                emulator.kill()


def put(folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            RemoteStore(url).put(path, f"{url}/{path.relative_to(folder)}")


def stored(url):
    store = RemoteStore(url)
    return {name: store.file(f"{url}/{name}").read() for name in store.objects(url)}


def test_a_conversion_is_written_replaced_and_verified(bucket, small_shards, tmp_path, capsys):
    put(TRAINED.path, f"{bucket}/run")
    convert(ZARR.path, f"{bucket}/out")
    convert(f"{bucket}/run", f"{bucket}/out")
    assert stored(f"{bucket}/out") == contents(convert(TRAINED.path, tmp_path / "out"))
    assert run_cli(capsys, "verify", f"{bucket}/run", f"{bucket}/out")[0] == 0


def test_the_cache_converts_once_and_a_node_fetches_from_it(bucket, small_shards, tmp_path):
    RemoteStore(bucket).put(ZARR.path, f"{bucket}/m.nemo")
    args = ModelArgs(checkpoint=f"{bucket}/m.nemo", cache_dir=f"{bucket}/cache")
    first, second = prepare_folder(args), prepare_folder(args)
    assert (first.converted, second.converted) == (True, False)
    with NodeCache.that_holds(second.folder).hold(second.url):
        assert contents(second.folder) == contents(convert(ZARR.path, tmp_path / "out"))
    assert [entry.in_use for entry in BucketCache(args.cache_dir).entries()] == [True]


def test_a_file_of_several_parts_arrives_whole(bucket, tmp_path):
    content = random.Random(0).randbytes(60 * 2**20)
    upload_sealed({"large": memory_blob("large", content)}, f"{bucket}/large", about={})
    node = NodeCache(tmp_path / "node")
    with node.hold(f"{bucket}/large"):
        assert (node.folder_for(f"{bucket}/large") / "large").read_bytes() == content


def test_an_uploaded_adapter_outlives_its_service(bucket, tmp_path):
    base = convert(ZARR.path, tmp_path / "base")
    places = {"bucket": f"{bucket}/adapters", "cache": f"{bucket}/store"}
    version, _ = Service(base, tmp_path, **places).upload("a", LORA.path.read_bytes())
    restarted = Service(base, tmp_path, **places)
    assert restarted.scan_twice()["a"].version == version
    assert restarted.conversions == 0


def test_a_batch_over_a_table_goes_on_after_a_stop(bucket):
    RemoteStore(bucket).write(f"{bucket}/rows.csv", CLEAN_CSV.encode())
    run(f"{bucket}/rows.csv", f"{bucket}/batch/out.jsonl", most=1)
    assert len(run(f"{bucket}/rows.csv", f"{bucket}/batch/out.jsonl")) == 1
    assert list(map(json.loads, stored(f"{bucket}/batch")["out.jsonl"].splitlines())) == ANSWERED


def test_a_missing_checkpoint_is_named(bucket, tmp_path):
    with pytest.raises(ConfigError, match=f"{bucket}/absent.nemo does not exist"):
        convert(f"{bucket}/absent.nemo", tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "library", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_library_is_named_with_its_extra(scheme, library, extra):
    program = f"import sys; sys.modules['{library}'] = None; from nemoserve.cli.main import main; sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", program, "inspect", f"{scheme}://b/m"], capture_output=True, text=True
    )
    assert f"pip install 'nemoserve[{extra}]'" in result.stderr
