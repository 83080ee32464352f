"""Run the service for real, and wait on what it does."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import ray
import yaml
from ray.cluster_utils import Cluster

from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES
from tests.support.references import ATLAS, ROOT

BIN = Path(sys.executable).parent
PATIENCE_S = 600


def wait_for(condition, describe=lambda: "", timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting: {describe()}"
        time.sleep(0.2)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def titled(root, title):
    """Its descendants whose title starts so, oldest first."""
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def janitors_of(owners):
    """They are nobody's children, but each names its owner."""
    pids = {str(owner.pid) for owner in owners}
    commands = [(process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    return [process for process, words in commands if "janitor.py" in "".join(words[-2:]) and words[-1] in pids]


def events(lines):
    """The data of each server-sent event, parsed unless it is the end mark."""
    for line in lines:
        if line.startswith("data: "):
            yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])


def text_of(events):
    choices = [choice for event in events if event != "[DONE]" for choice in event.get("choices", [])]
    return "".join(choice["text"] if "text" in choice else choice["delta"].get("content") or "" for choice in choices)


def _call_replica(address, model, method, *arguments):
    from ray import serve

    ray.init(address, log_to_driver=False, ignore_reinit_error=True)
    response = (
        serve.get_deployment_handle("Replica", model)
        .options(method_name=method, stream=method == "answer")
        .remote(*arguments)
    )
    return list(response) if method == "answer" else response.result()


class Endpoint:
    def __init__(self, key="none"):
        # Serve's handles outlive `ray.shutdown` and would start Ray again, so they get a process of their own.
        self._insider = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # A new connection each time: HAProxy closes idle ones when it reloads, which it does on every deploy.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_S, limits=limits, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S)

    def behind_ingress(self, model, method, *arguments):
        return self._insider.submit(_call_replica, self.ray_address, model, method, *arguments).result()

    def models(self):
        with contextlib.suppress(httpx.TransportError):
            if (response := self.http.get("/status")).status_code == 200:
                return response.json()["models"]
        return {}

    def wait_until(self, name, condition):
        def holds():
            model = self.models().get(name)
            assert not model or condition(model) or model["phase"] != "failed" or "keeps trying" in model["detail"], (
                model
            )
            return model if model and condition(model) else None

        return wait_for(holds, self.models)

    def wait_for_phase(self, name, phase):
        return self.wait_until(name, lambda model: model["phase"] == phase)

    def wait_for_replicas(self, name, count):
        settled = {"running": count, "starting": 0, "stopping": 0}
        return self.wait_until(name, lambda model: settled.items() <= model["replicas"].items())

    def complete(self, model, prompt="", **fields):
        return self.http.post("/v1/completions", json={"model": model, "prompt": prompt, "temperature": 0, **fields})

    @contextlib.contextmanager
    def stream(self, model, prompt="", **fields):
        body = {"model": model, "prompt": prompt, "temperature": 0, "stream": True, **fields}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            yield events(response.iter_lines()) if response.status_code == 200 else iter([json.loads(response.read())])

    def assert_greedy(self, name, reference):
        for prompt in reference.expected["prompts"]:
            response = self.complete(name, prompt["input_ids"], max_tokens=16, ignore_eos=True, return_token_ids=True)
            assert response.status_code == 200, response.text
            assert response.json()["choices"][0]["token_ids"] == prompt["greedy_ids"]


class Terminal(Endpoint):
    """A command that serves until Ctrl-C, as a user would run it."""

    def start(self, command, folder, cwd=ROOT, **environment):
        self._log = folder / "terminal.log"
        as_a_user = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_MODE"}
        environment = as_a_user | {"RAY_ADDRESS": "local", "NEMOSERVE_CACHE_DIR": str(folder / "cache")} | environment
        with open(self._log, "wb") as log:
            self.process = psutil.Popen(
                command,
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
            )

    @property
    def printed(self):
        return self._log.read_text()

    @property
    def ray_address(self):
        (gcs,) = (process for process in self.process.children(recursive=True) if process.name() == "gcs_server")
        return f"127.0.0.1:{next(each.laddr.port for each in gcs.net_connections() if each.status == 'LISTEN')}"

    @property
    def log_folder(self):
        (raylet,) = (process for process in self.process.children(recursive=True) if process.name() == "raylet")
        return Path(next(word for word in raylet.cmdline() if word.startswith("--log_dir=")).partition("=")[2])

    def wait_for_text(self, text):
        wait_for(lambda: text in self.printed or not alive(self.process), lambda: self.printed)
        assert text in self.printed

    def interrupt(self):
        """Ctrl-C. Returns the processes that stayed, after ending them."""
        self._insider.shutdown()
        if not alive(self.process):
            return []
        family = [self.process, *self.process.children(recursive=True)]
        family += janitors_of(family)
        os.killpg(self.process.pid, signal.SIGINT)
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not any(map(alive, family)), timeout=120)
        stayed = [(process, process.cmdline()) for process in family if alive(process)]
        for process, _ in stayed:
            process.kill()
        return stayed


class RayCluster(Endpoint):
    """A cluster of several nodes on this machine, to which configs are deployed one after another."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.applications = {}
        self.nodes = Cluster()

    @property
    def ray_address(self):
        return self.nodes.address

    def add_node(self, **resources):
        node = self.nodes.add_node(object_store_memory=100 * 2**20, include_dashboard=False, **resources)
        if not ray.is_initialized():
            ray.init(self.nodes.address, log_to_driver=False)
        return node

    def deploy(self, *, keep=False, builder="nemoserve_ray:build_model", ingress=None, **models):
        """Serve these models, and with `keep` the present ones too."""
        gone = set() if keep else self.applications.keys() - models.keys()
        self.applications = {name: each for name, each in self.applications.items() if name not in gone}
        for name, args in models.items():
            args = {"checkpoint": str(ATLAS.path), "cache_dir": str(self.folder / "cache")} | args
            self.applications[name] = {"name": name, "import_path": builder, "route_prefix": None, "args": args}
        config = {
            "proxy_location": "HeadOnly",
            "http_options": {"host": "127.0.0.1", "port": self.port},
            "controller_options": {"runtime_env": {"env_vars": LOCAL_SERVE_SWITCHES}},
            "applications": [
                {"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress", **(ingress or {})},
                *self.applications.values(),
            ],
        }
        self.config = self.folder / "serve_config.yaml"
        self.config.write_text(yaml.safe_dump(config))
        command = [BIN / "serve", "run", self.config, "--address", self.nodes.address, "--non-blocking"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "Submitted" in result.stdout + result.stderr, result.stdout + result.stderr
        wait_for(lambda: self.http_is_up() and self.models().keys() == self.applications.keys(), self.models)

    def http_is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def processes(self, title):
        return titled(psutil.Process(), title)

    def replicas(self, name):
        return self.processes(f"ray::ServeReplica:{name}:Replica")

    def placement_groups(self):
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

    def shut_down(self):
        self._insider.shutdown()
        raylets = [process for process in psutil.Process().children() if process.name() == "raylet"]
        family = [process for raylet in raylets for process in raylet.children(recursive=True)]
        ray.shutdown()
        self.nodes.shutdown()
        for process in filter(alive, family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
