"""`serve run` with an ingress that cannot start, on a machine so slow that HAProxy starts late."""

import contextlib
import os
import subprocess
import time

import httpx
import pytest
import tritonclient.grpc as grpcclient
import yaml
from tritonclient.utils import InferenceServerException

from nemoserve_ray.serve_config import single_model_config
from tests.support.ray_cluster import BIN, Terminal, alive, free_port, titled, wait_for
from tests.support.references import ATLAS

pytestmark = pytest.mark.slow

LONGER_THAN_SERVES_PATIENCE_S = 18  # By default it gives a proxy three tries of 5 s.


class Service(Terminal):
    """A service on all addresses, so that its ingress needs keys, with one model on the fake engine."""

    def write_config(self, **ingress_args):
        config = single_model_config("m", {}, "0.0.0.0", self.port, self.grpc_port, **ingress_args)
        config["applications"][1] |= {
            "import_path": "tests.support.fake_engine:build_model",
            "args": {"checkpoint": str(ATLAS.path)},
        }
        self.config.write_text(yaml.safe_dump(config))

    def serve(self, *words):
        environment = os.environ | {"RAY_AUTH_MODE": "disabled"}
        return subprocess.check_output([BIN / "serve", *words], env=environment, text=True)

    def application(self, name):
        return yaml.safe_load(self.serve("status"))["applications"][name]

    def status_of(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path, timeout=5).status_code
        return None


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusal")
    service = Service()
    service.config = folder / "config.yaml"
    service.grpc_port = free_port()
    service.write_config()
    service.start([BIN / "serve", "run", service.config], folder, NEMOSERVE_API_KEYS="", RAY_AUTH_MODE="disabled")
    try:
        (manager,) = wait_for(lambda: titled(service.process, "ray::HAProxyManager"), lambda: service.printed)
        manager.suspend()
        time.sleep(LONGER_THAN_SERVES_PATIENCE_S)
        assert alive(manager), "Serve gave up on an HAProxy that was slow to start"
        manager.resume()
        service.wait_for_text("the ingress failed")
        yield service
    finally:
        service.interrupt()


def test_with_no_keys_requests_fail_with_the_cause_until_the_config_is_mended(service):
    wait_for(lambda: service.status_of("/health") == 503, lambda: service.printed, 120)
    refusal = service.complete("m")
    assert refusal.status_code == 503
    assert "NEMOSERVE_API_KEYS is not set" in refusal.json()["error"]["message"]

    def grpc_refusal():
        client = grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}")
        with client, pytest.raises(InferenceServerException) as raised:
            client.get_model_metadata("m", client_timeout=5)
        return str(raised.value)

    wait_for(lambda: "NEMOSERVE_API_KEYS is not set" in grpc_refusal(), grpc_refusal, 60)

    # KubeRay would move the traffic to a cluster whose applications are all running.
    wait_for(lambda: service.application("nemoserve")["status"] == "DEPLOY_FAILED", timeout=120)
    assert service.status_of("/health") == 503

    service.write_config(allow_anonymous=True)
    service.serve("deploy", service.config)
    wait_for(lambda: service.status_of("/health") == 200, lambda: service.printed, 120)

    # A mistake in an update leaves the ingress that works in its place.
    service.write_config(allow_anonymus=True)
    service.serve("deploy", service.config)
    wait_for(lambda: "allow_anonymus" in service.application("nemoserve")["message"], timeout=120)
    assert service.complete("m").status_code == 200
