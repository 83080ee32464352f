"""An engine fetches no image unless its config allows that.

No model here takes images, so this asks vLLM's own fetcher, with the options that an engine is given.
"""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from nemoserve.config import ModelArgs
from nemoserve.engine.options import engine_spec
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.vllm_internals.server import parse_options

LLAMA_8B = ModelShape(32, 32, 8, 128, 14336, 131072, None, "bfloat16", 16 * 10**9)
IMAGE_SIZE = (3, 2)


@pytest.fixture
def image_file(tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", IMAGE_SIZE).save(path)
    return path


@pytest.fixture
def image_url(image_file):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=image_file.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{image_file.name}"
        server.shutdown()


def fetch(url, model_folder, **engine):
    from vllm.multimodal.media.connector import MediaConnector

    spec = engine_spec(ModelArgs(checkpoint="none", engine=engine), "cpu", model_folder, LLAMA_8B, stage_bundles=None)
    options = parse_options(spec.options)
    connector = MediaConnector(
        allowed_local_media_path=options.allowed_local_media_path,
        allowed_media_domains=options.allowed_media_domains,
    )
    return connector.fetch_image(url)


def test_a_url_is_fetched_only_from_an_allowed_domain(image_url, tmp_path):
    assert fetch(image_url, tmp_path, allowed_media_domains=["127.0.0.1"]).size == IMAGE_SIZE
    with pytest.raises(Exception, match="allowed"):
        fetch(image_url, tmp_path)


def test_a_file_is_read_only_from_an_allowed_folder(image_file, tmp_path):
    assert fetch(image_file.as_uri(), tmp_path, allowed_local_media_path=str(tmp_path)).size == IMAGE_SIZE
    with pytest.raises(Exception, match="allowed"):
        fetch(image_file.as_uri(), tmp_path)
