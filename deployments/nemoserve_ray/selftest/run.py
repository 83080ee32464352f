"""One run of the self-test: its settings, the order of its steps, and what it must undo."""

import re
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import ray
import torch

from nemoserve.config import Device, ModelArgs, parse
from nemoserve.engine.devices import installed_device
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.prefill_options import require_nixl
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.versions import require_pinned_versions
from nemoserve_ray.cluster_probe import live_nodes
from nemoserve_ray.model.placement import RESOURCE_NAMES, describe_resources, plan_placement
from nemoserve_ray.selftest import nodes
from nemoserve_ray.selftest.batch import check_batch
from nemoserve_ray.selftest.checks import SEQUENCES_AT_ONCE, Checks
from nemoserve_ray.selftest.connection import joined, local_ray
from nemoserve_ray.selftest.conversion import convert
from nemoserve_ray.selftest.mirror import CACHE, Mirror
from nemoserve_ray.selftest.report import Report
from nemoserve_ray.selftest.service import Service
from nemoserve_ray.selftest.specimen import ADAPTER, HEADS, LAYERS, Specimen
from nemoserve_ray.selftest.steps import START_LIMIT_S, CheckFailedError, Steps, attempts

_CPUS_A_WORKER = 0.25  # So that a small machine holds a parallel layout.
_LOG_LINES = 40


def run_selftest(tp: int, pp: int, address: str, folder: Path, report: Report, *, prefill: bool = False) -> None:
    _require_layout(tp, pp)
    require_pinned_versions()
    device = installed_device()
    report.layout = {"device": device, "TP": tp, "PP": pp, "checkpoint": "bfloat16"}
    steps = Steps(report)
    args = _model_args(tp, pp, device, folder)
    if prefill:
        require_nixl()
        args["prefill"] = {"min_prompt_tokens": 1}  # So the other checks go through the prefiller too.
    run = _Run(args, device, address, folder, report)
    checks = Checks(run.service, run.specimen)
    try:
        steps.run("ray", run.connect)
        steps.run("convert", run.convert, needs="ray")
        steps.run("devices", run.find_devices, needs="convert")
        steps.run("start", run.start, needs="devices")
        if prefill:
            steps.run("prefill", run.prefill, needs="start")
        steps.run("tokens", checks.tokens, needs="start")
        if device == "neuron":
            steps.skip("adapter", "the Neuron plugin has no LoRA")
        else:
            steps.run("adapter", checks.adapter, needs="start")
        steps.run("streaming", checks.streaming, needs="start")
        steps.run("triton", checks.triton, needs="start")
        steps.run("resumption", checks.resumption, needs="start")
        steps.run("abort", checks.abort, needs="start")  # After the others, which a failed abort would hold up.
        if device == "neuron":
            steps.skip("swap", "vLLM cannot swap weights on Neuron")
        else:
            steps.run("swap", run.swap, needs="start")
        steps.run("batch", run.batch, needs="devices")
    finally:
        steps.clean_up(run.clean_up)
    report.nodes = report.nodes or {"here": nodes.describe_this_node()}


def _require_layout(tp: int, pp: int) -> None:
    sizes = [size for size in range(1, HEADS + 1) if HEADS % size == 0]
    if tp not in sizes:
        raise ConfigError(f"--tensor-parallel-size must be one of {', '.join(map(str, sizes))}, not {tp}.")
    if not 1 <= pp <= LAYERS:
        raise ConfigError(f"--pipeline-parallel-size must be from 1 to {LAYERS}, not {pp}.")


def _model_args(tp: int, pp: int, device: Device, folder: Path) -> JsonObject:
    """What is not set here, such as the dtype, is what any model gets."""
    return {
        "checkpoint": str(folder / "model.nemo"),
        "adapters": {} if device == "neuron" else {ADAPTER: str(folder / "adapter.nemo")},
        "cache_dir": str(folder / CACHE),
        "weight_storage": "cache",
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "cpus_per_worker": _CPUS_A_WORKER,
        "drain_timeout_s": 1,
        "engine": {"max_num_seqs": SEQUENCES_AT_ONCE},
    }


class _Run:
    def __init__(self, args: JsonObject, device: Device, address: str, folder: Path, report: Report) -> None:
        self._args = args
        self._model = parse(ModelArgs, args)
        self._device = device
        self._address = address
        self._folder = folder
        self._report = report
        self._undo = ExitStack()
        torch.set_num_threads(1)  # More would spin on the cores that an engine needs.
        self.specimen = Specimen()
        self.service = Service(folder)

    def connect(self) -> str:
        self._folder.mkdir(mode=0o700)
        self._undo.callback(shutil.rmtree, self._folder, ignore_errors=True)
        if self._address == "local":
            self._undo.enter_context(local_ray(cpus=self._model.workers))
            return "started one of its own"
        self._undo.enter_context(joined(self._address))
        return f"joined the cluster at {ray.get_runtime_context().gcs_address}"

    def convert(self) -> str:
        files = self._folder / "model.nemo", self._folder / "adapter.nemo"
        self.specimen.save(*files)
        self._mirror = self._undo.enter_context(closing(Mirror(self._folder, RESOURCE_NAMES[self._device])))
        self._mirror.send_to_head(*files)
        (head,) = nodes.nodes_with(nodes.HEAD)
        shape = nodes.result_of(nodes.on_node(head, convert, self._model))
        return f"a NeMo Llama of {shape.layers} layers and {shape.weight_bytes / 1e6:.0f} MB"

    def find_devices(self) -> str:
        placement = plan_placement(self._model, self._device, live_nodes())
        room = nodes.wait_for_room(placement, can_grow=self._address != "local")
        self._report.nodes = nodes.describe_nodes(room)
        self._mirror.spread_cache()
        return f"{describe_resources(placement.needed)} on {len(room)} of {len(live_nodes())} nodes"

    def start(self) -> str:
        self._undo.callback(self.service.close)
        self.service.deploy(self._args)
        try:
            self.service.wait_until_ready(list(self._model.adapters))
        except CheckFailedError as error:
            raise CheckFailedError(_with_log(str(error))) from None
        self._mirror.spread_cache()  # The Converter has added its copy of the adapter.
        used = nodes.nodes_of_replica(self.service.running_replica()["replica_id"])
        if used != self._report.nodes.keys():
            self._report.nodes = nodes.describe_nodes(used)
        return f"one replica, behind {'HAProxy and the ingress' if self.service.has_proxy else 'a private ingress'}"

    def prefill(self) -> str:
        for _ in attempts(START_LIMIT_S):
            status = self.service.status()["prefill"]
            if status["replicas"]["running"]:
                return Checks(self.service, self.specimen).prefill()
            problem = status["last_error"]
            if problem and (self._address == "local" or "waits for" not in problem):  # A cluster may grow.
                raise CheckFailedError(_with_log(problem))
            self._mirror.spread_cache()
        raise CheckFailedError(f"No prefiller ran within {START_LIMIT_S} s: {status}")

    def swap(self) -> str:
        """Give the running replica other weights, as following a run does."""
        later = Specimen(seed=1)
        later.prompts = self.specimen.prompts  # So that the prefix cache has them from the earlier weights.
        checkpoint = self._folder / "later.nemo"
        later.save(checkpoint, self._folder / "unused.nemo")
        self._mirror.send_to_head(checkpoint)
        (head,) = nodes.nodes_with(nodes.HEAD)
        args = self._model.model_copy(update={"checkpoint": str(checkpoint)})
        folder = nodes.result_of(nodes.on_node(head, prepare_folder, args)).folder
        self._mirror.spread_cache()
        self.service.swap_weights(folder)
        return Checks(self.service, later).tokens()

    def batch(self) -> str:
        self.service.close()  # The batch needs its devices.
        return check_batch(self.specimen, self._args, self._folder)

    def clean_up(self) -> str:
        self._undo.close()
        return "removed what the run made"


def _with_log(problem: str) -> str:
    """The end of the log that `problem` names, which may not outlive the run."""
    named = re.search(r"\(see (\S+\.log)\)", problem)
    if not (named and Path(named[1]).exists()):
        return problem
    return "\n".join([problem, *Path(named[1]).read_text(errors="replace").splitlines()[-_LOG_LINES:]])
