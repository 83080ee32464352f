"""The two builders that a serve config names: one makes the ingress's Serve application, and one a model's."""

import os
import uuid
from dataclasses import asdict, replace
from typing import NamedTuple

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from nemoserve.config import KEYS_FILE, Device, IngressArgs, ModelArgs, Prefill, parse
from nemoserve.conversion.caches import model_files
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.model_kind import is_known_to_pool
from nemoserve.engine.options import EngineSpec, Split, engine_spec, sequences_at_once
from nemoserve.engine.prefill_options import require_nixl, require_splittable, split_spec
from nemoserve.engine.startup import start_vllm
from nemoserve.errors import NemoserveError
from nemoserve.json_types import JsonObject
from nemoserve.versions import require_pinned_versions
from nemoserve_ray import ray_internals
from nemoserve_ray.cluster_probe import live_nodes
from nemoserve_ray.ingress.access import is_loopback, problem_at_start
from nemoserve_ray.ingress.deployment import Ingress
from nemoserve_ray.ingress.models.cluster_report import host_of
from nemoserve_ray.ingress.stand_in import refuse_to_start
from nemoserve_ray.model.autoscaling import autoscaling_config, ingress_autoscaling, prefill_autoscaling
from nemoserve_ray.model.converter import Converter
from nemoserve_ray.model.deployment_info import (
    CONVERTER,
    INGRESS,
    PREFILLER,
    REPLICA,
    DeploymentInfo,
    PrefillInfo,
    preparation_key,
)
from nemoserve_ray.model.initial_conversion import ServableModel, prepare_model, until_available
from nemoserve_ray.model.placement import ON_THE_HEAD, Placement, plan_placement
from nemoserve_ray.model.replica import Replica

_INGRESS_DRAIN_S = 600
_INGRESS_REQUESTS = 100_000  # Each model bounds its own queue.
_CONVERTER_REQUESTS = 1000  # Each ingress keeps one open.
_NO_ACCESS_LOG = {"enable_access_log": False}
_DEPLOYMENT_SWITCHES = {
    # Between deployments Serve carries 4 MB at most, which the list of many thousand adapters passes.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**30),
    # By default Serve updates its metrics ten times a second, in every process and for every handle.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    # At Ray's default of 15, any other process of the node comes before the engine, which it does not for `vllm serve`.
    "RAY_worker_niceness": "0",
}


def build_ingress(args: JsonObject) -> serve.Application:
    """An ingress that cannot start is replaced by a stand-in, which tells each client why."""
    try:
        require_pinned_versions()
        ingress = parse(IngressArgs, args)
        placement = ON_THE_HEAD if ingress.on_head else {"num_cpus": 1}
        _require_keys_if_exposed(ingress, placement)
    except NemoserveError as error:
        return refuse_to_start(str(error))
    return serve.deployment(
        Ingress,
        name=INGRESS,
        ray_actor_options=placement | {"runtime_env": _runtime_env()},
        autoscaling_config=ingress_autoscaling(ingress, len(os.sched_getaffinity(0))),
        max_ongoing_requests=_INGRESS_REQUESTS,
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_S,
        max_surge_percent=100,
    ).bind(ingress)


def _runtime_env() -> JsonObject:
    """The application's `runtime_env`, in which its builder runs, with our switches added.

    Serve itself passes the application's on only to a deployment that sets none of its own.
    """
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return inherited | {"env_vars": _DEPLOYMENT_SWITCHES | inherited.get("env_vars", {})}


def _require_keys_if_exposed(ingress: IngressArgs, placement: JsonObject) -> None:
    """The ingress checks this again as it starts. But if it fails only then, Serve holds the requests for it."""
    details = ray_internals.running_serve_details()
    if details is None:
        return
    host = host_of(details)
    if KEYS_FILE not in os.environ and (ingress.allow_anonymous or is_loopback(host)):
        return
    # The builder may run on another node than the ingress will, and that node's environment is the one that counts.
    if problem := ray.get(ray.remote(problem_at_start).options(**placement).remote(ingress, host)):
        raise problem


def build_model(args: JsonObject) -> serve.Application:
    """Converts first and binds afterwards, so that no device is held during conversion."""
    return build_model_on(start_vllm, args)


def build_model_on(starter: EngineStarter, args: JsonObject) -> serve.Application:
    """`build_model` for any engine, so that what lies around the engine can be tested and measured alone."""
    try:
        require_pinned_versions()
        model_args = parse(ModelArgs, args)
        device = resolve_device(model_args)
        if model_args.prefill:
            require_nixl()
        model = prepare_model(model_args, preparation_key(args))
        model.shape.check(model_args, device)
        return until_available(lambda: _bind_deployments(model_args, device, model, starter), report=print)
    except NemoserveError as error:
        raise RayServeException(str(error)) from None  # Serve retries any other exception, and shows its traceback.


def _bind_deployments(
    args: ModelArgs, device: Device, model: ServableModel, starter: EngineStarter
) -> serve.Application:
    build = uuid.uuid4().hex
    split = (
        Split(is_prefiller=False, min_prompt_tokens=args.prefill.min_prompt_tokens, build=build)
        if args.prefill
        else None
    )
    replicas = _plan_pool(args, device, model, build, split)
    # In an update, Serve would wait for ever for a new replica that has no room to start beside the old one.
    surge = 1 if replicas.info.placement.fits(ray_internals.free_resources_by_node()) else 0
    scaling = autoscaling_config(args, device)
    pools = [replicas.bind(model, starter, name=REPLICA, autoscaling_config=scaling, max_surge_percent=surge)]
    if args.prefill and split:
        require_splittable(args, device, model.shape, is_pooling=is_known_to_pool(model_files(model.folder, model.url)))
        prefillers = _plan_pool(args.for_prefillers(), device, model, build, replace(split, is_prefiller=True))
        scaling = prefill_autoscaling(args.prefill, device)
        # An old one stops before a new one starts, which leaves the room to the decoders and fails no request.
        pools.append(prefillers.bind(model, starter, name=PREFILLER, autoscaling_config=scaling, max_surge_percent=0))
    max_lora_rank = replicas.spec.options["max_lora_rank"] if args.has_adapters else None
    # The Converter is the root, since Serve gives a root ports and a draining period that a replica has no use for.
    return serve.deployment(
        Converter,
        name=CONVERTER,
        ray_actor_options=dict(ON_THE_HEAD),
        max_ongoing_requests=_CONVERTER_REQUESTS,
        max_surge_percent=100,
        logging_config=_NO_ACCESS_LOG,
    ).bind(args, model, build, max_lora_rank, *pools)


class _Pool(NamedTuple):
    """One deployment of engines: a model's replicas, or its prefillers."""

    args: ModelArgs
    spec: EngineSpec
    info: DeploymentInfo

    def bind(self, model: ServableModel, starter: EngineStarter, **options: object) -> serve.Application:
        placement = self.info.placement
        return serve.deployment(
            Replica,
            user_config=asdict(self.info),
            ray_actor_options=placement.actor_options | {"runtime_env": _runtime_env()},
            placement_group_bundles=placement.bundles,
            placement_group_strategy=placement.strategy,
            graceful_shutdown_timeout_s=self.args.drain_timeout_s,
            health_check_period_s=2,
            logging_config=_NO_ACCESS_LOG,
            **options,
        ).bind(self.args, self.spec.device, self.spec, self.info, model.record, starter)


def _plan_pool(args: ModelArgs, device: Device, model: ServableModel, build: str, split: Split | None) -> _Pool:
    placement = plan_placement(args, device, live_nodes())
    spec = engine_spec(args, device, model.folder, model.shape, stage_bundles=placement.stage_bundles, url=model.url)
    info = _deployment_info(args, model, spec, placement, build)
    return _Pool(args, split_spec(spec, split) if split else spec, info)


def _deployment_info(
    args: ModelArgs, model: ServableModel, spec: EngineSpec, placement: Placement, build: str
) -> DeploymentInfo:
    capacity = sequences_at_once(args, spec.device)
    adapter_slots = spec.options["max_loras"] if args.has_adapters else 0
    may_lack_slots = args.has_adapters and (args.adapter_dir is not None or len(args.adapters) >= adapter_slots)
    return DeploymentInfo(
        build=build,
        max_model_len=model.shape.served_length(args) or None,
        min_replicas=args.autoscaling.min_replicas,
        max_replicas=args.autoscaling.effective_max_replicas,
        capacity=capacity,
        max_queued_requests=args.max_queued_requests,
        max_wait_s=args.max_wait_s,
        max_retries=args.max_retries,
        placement=placement,
        has_adapters=args.has_adapters,
        max_upload_bytes=args.max_adapter_bytes if args.adapter_dir else None,
        lora_uids=args.lora_uids,
        triton=args.triton.model_dump(),
        adapter_slots=adapter_slots,
        kept_for_base=max(1, capacity // 4) if may_lack_slots else 0,
        follows=args.follow is not None,
        record=model.record.to_json(),
        prefill=_prefill_info(args.prefill) if args.prefill else None,
    )


def _prefill_info(prefill: Prefill) -> PrefillInfo:
    return PrefillInfo(prefill.autoscaling.min_replicas, prefill.autoscaling.effective_max_replicas, prefill.max_wait_s)
