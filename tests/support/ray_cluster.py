"""Run the service for real, and wait on what it does.

`Terminal` runs a command as a user would. `RayCluster` has several nodes, and takes one config after another. Both are
an `Endpoint`, which is a client of the service. Ray and Serve use fixed ports, so only one may be alive at a time.
"""

import asyncio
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

from nemoserve_ray.channel.messages import ChannelAddress
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES
from tests.support.channels import all_frames, connected
from tests.support.references import ATLAS, ROOT

BIN = Path(sys.executable).parent
PATIENCE_S = 600
_TRIES_TO_REACH_EVERY_INGRESS = 8


def wait_for(condition, describe=lambda: "", timeout=PATIENCE_S):
    """Poll `condition` until it returns something true, and return that. `describe` gives the failure's message."""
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
    """Whether the process still runs. One that has exited, but that its parent has not reaped, does not."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_ended(processes):
    wait_for(lambda: not any(map(alive, processes)), lambda: list(filter(alive, processes)))


def kill_all(processes):
    for process in filter(alive, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def titled(root, title):
    """The descendants of the process `root` whose title, as `ps` shows it, starts with `title`. Oldest first."""
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def listening(*processes):
    """The host and port of each socket that these processes listen on."""
    addresses = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray's workers come and go.
            addresses += [connection.laddr for connection in process.net_connections() if connection.status == "LISTEN"]
    return addresses


def janitors_of(owners):
    """The processes that clean up after these. A janitor is nobody's child, but its last argument names its owner."""
    owner_pids = {str(owner.pid) for owner in owners}
    janitors = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if "janitor.py" in "".join(words[-2:]) and words[-1] in owner_pids:
            janitors.append(process)
    return janitors


def events(lines):
    """The data of each server-sent event, parsed unless it is the end mark, "[DONE]"."""
    for line in lines:
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)


def text_of(events):
    """The whole text that the events of a completion or of a chat carry."""
    choices = [choice for event in events if event != "[DONE]" for choice in event.get("choices", [])]
    return "".join(map(_text_of_choice, choices))


def _text_of_choice(choice):
    if "text" in choice:
        return choice["text"]
    return choice["delta"].get("content") or ""


def _call_replica(address, deployment, model, method, *arguments):
    from ray import serve

    ray.init(address, log_to_driver=False, ignore_reinit_error=True)
    return serve.get_deployment_handle(deployment, model).options(method_name=method).remote(*arguments).result()


class Endpoint:
    """Clients for a service on a port of its own, and the requests that many tests make of it."""

    def __init__(self, key="none"):
        # Serve's handles outlive `ray.shutdown` and would start Ray again, so they get a process of their own.
        self._handle_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # A new connection each time: HAProxy closes idle ones when it reloads, which it does on every deploy.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_S, limits=limits, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S)

    def behind_ingress(self, model, method, *arguments, deployment="Replica"):
        """Call a method of one of the model's Replicas directly, through a Serve handle."""
        return self._handle_process.submit(
            _call_replica, self.ray_address, deployment, model, method, *arguments
        ).result()

    def channel_address(self, model, deployment="Replica"):
        return ChannelAddress(**self.behind_ingress(model, "record_replica_metadata", deployment=deployment))

    def frames_of(self, model, call):
        """Send a call to one of the model's Replicas as an ingress would, and return the frames of its answer."""

        async def frames():
            async with connected(self.channel_address(model)) as channel:
                return await all_frames(channel.call(call))

        return asyncio.run(frames())

    def models(self):
        """Each model's entry in `/status`. Empty while the service does not answer."""
        with contextlib.suppress(httpx.TransportError):
            response = self.http.get("/status")
            if response.status_code == 200:
                return response.json()["models"]
        return {}

    def wait_until(self, name, condition):
        """Wait until the model's entry in `/status` meets the condition, and return that entry."""

        def matching_status():
            model = self.models().get(name)
            if not model:
                return None
            if condition(model):
                return model
            has_failed_for_good = model["phase"] == "failed" and "keeps trying" not in model["detail"]
            assert not has_failed_for_good, model
            return None

        return wait_for(matching_status, self.models)

    def wait_on_every_ingress(self, condition):
        """HAProxy gives requests to the ingresses in turn, and they do not all hear of a change at once."""
        wait_for(lambda: all(condition() for _ in range(_TRIES_TO_REACH_EVERY_INGRESS)), self.models)

    def wait_for_phase(self, name, phase):
        return self.wait_until(name, lambda model: model["phase"] == phase)

    def wait_for_replicas(self, name, count):
        """Wait until that many replicas run, and none is starting or stopping."""
        wanted = {"running": count, "starting": 0, "stopping": 0}
        return self.wait_until(name, lambda model: wanted.items() <= model["replicas"].items())

    def complete(self, model, prompt="", **fields):
        return self.http.post("/v1/completions", json={"model": model, "prompt": prompt, "temperature": 0, **fields})

    @contextlib.contextmanager
    def stream(self, model, prompt="", **fields):
        """Gives an iterator over a completion's events. If the request is refused, its one item is the error's body."""
        body = {"model": model, "prompt": prompt, "temperature": 0, "stream": True, **fields}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            if response.status_code == 200:
                yield events(response.iter_lines())
            else:
                yield iter([json.loads(response.read())])

    def assert_greedy(self, name, reference):
        """The model must continue each of the reference's prompts with the tokens that the reference records."""
        for prompt in reference.expected["prompts"]:
            response = self.complete(name, prompt["input_ids"], max_tokens=16, ignore_eos=True, return_token_ids=True)
            assert response.status_code == 200, response.text
            token_ids = response.json()["choices"][0]["token_ids"]
            assert token_ids == prompt["greedy_ids"], f"{name} gave {token_ids}, not {prompt['greedy_ids']}"


class Terminal(Endpoint):
    """A command that serves until Ctrl-C, as a user would run it."""

    def start(self, command, folder, cwd=ROOT, **environment):
        """Start the command with these further variables. Its log and its cache go into `folder`."""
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
        connections = self._descendant("gcs_server").net_connections()
        port = next(connection.laddr.port for connection in connections if connection.status == "LISTEN")
        return f"127.0.0.1:{port}"

    @property
    def log_folder(self):
        """Where the command's Ray writes its logs."""
        flag = next(word for word in self._descendant("raylet").cmdline() if word.startswith("--log_dir="))
        return Path(flag.removeprefix("--log_dir="))

    def _descendant(self, name):
        named = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray's workers come and go.
                if process.name() == name:
                    named.append(process)
        (process,) = named
        return process

    def wait_for_text(self, text):
        wait_for(lambda: text in self.printed or not alive(self.process), lambda: self.printed)
        assert text in self.printed, self.printed

    def interrupt(self):
        """Press Ctrl-C. Returns the processes that stayed, each with its command line, after ending them."""
        self._handle_process.shutdown()
        if not alive(self.process):
            return []
        family = [self.process, *self.process.children(recursive=True)]
        family += janitors_of(family)
        os.killpg(self.process.pid, signal.SIGINT)
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not any(map(alive, family)), timeout=120)
        stayed = [(process, process.cmdline()) for process in family if alive(process)]
        kill_all(family)
        return stayed


class RayCluster(Endpoint):
    """A cluster of several nodes on this machine, to which configs are deployed one after another."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.applications = {}
        self.nodes = Cluster()
        self._earlier_processes = set(psutil.Process().children(recursive=True))  # Other tests left them.

    @property
    def ray_address(self):
        return self.nodes.address

    def add_node(self, **resources):
        """Add a node. The first one is the head, and this process connects to it."""
        node = self.nodes.add_node(object_store_memory=100 * 2**20, include_dashboard=False, **resources)
        if not ray.is_initialized():
            ray.init(self.nodes.address, log_to_driver=False)
        return node

    def remove_nodes(self, nodes):
        """Remove those of these nodes that are still there, and wait until Ray knows that all of them are gone."""
        node_ids = {node.node_id for node in nodes}
        for node in nodes:
            if node in self.nodes.worker_nodes:
                self.nodes.remove_node(node)
        wait_for(lambda: not any(node["Alive"] for node in ray.nodes() if node["NodeID"] in node_ids), ray.nodes)

    def deploy(self, *, keep=False, builder="nemoserve_ray:build_model", ingress=None, environment=None, **models):
        """Serve these models, each given by its name and its `args`, and with `keep` the present ones too.

        `ingress` holds further keys for the ingress's application, and `environment` variables for the models. This
        returns once every ingress lists just those models, which may still be starting.
        """
        self.applications = {name: entry for name, entry in self.applications.items() if keep or name in models}
        for name, args in models.items():
            args = {"checkpoint": str(ATLAS.path), "cache_dir": str(self.folder / "cache")} | args
            self.applications[name] = {"name": name, "import_path": builder, "route_prefix": None, "args": args}
            if environment:
                self.applications[name]["runtime_env"] = {"env_vars": environment}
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
        wait_for(self.http_is_up, self.models)
        self.wait_on_every_ingress(lambda: self.models().keys() == self.applications.keys())

    def remove_models(self, ingress=None):
        """Leave only the ingress, and wait until the models' devices are free."""
        self.deploy(ingress=ingress)
        wait_for(lambda: not self.placement_groups(), self.placement_groups)

    def http_is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def processes(self, title):
        """The cluster's processes whose title starts with `title`, oldest first."""
        return [process for process in titled(psutil.Process(), title) if process not in self._earlier_processes]

    def replicas(self, name):
        return self.processes(f"ray::ServeReplica:{name}:Replica")

    def placement_groups(self):
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

    def shut_down(self):
        self._handle_process.shutdown()
        raylets = [process for process in psutil.Process().children() if process.name() == "raylet"]
        family = [process for raylet in raylets for process in raylet.children(recursive=True)]
        ray.shutdown()
        self.nodes.shutdown()
        kill_all(family)
