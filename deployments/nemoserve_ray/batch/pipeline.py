"""One model's pending lines through Ray Data, on as many replica groups as there is room for."""

import itertools
import logging
import pickle
import warnings
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tqdm import tqdm

from nemoserve.batch.index import pending_chunks
from nemoserve.batch.models import BatchModel
from nemoserve.batch.poison_lines import DEATHS_TO_FIND_A_LINE
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.options import engine_spec, sequences_at_once
from nemoserve.errors import ConfigError, EngineError
from nemoserve_ray import ray_internals
from nemoserve_ray.batch.worker import COLUMN, Answered, BatchWorker
from nemoserve_ray.hardware import live_nodes
from nemoserve_ray.model.placement import Placement, plan_placement
from nemoserve_ray.model.supervised_engine import StartBackend

CHUNK_LINES = 32
MAX_RESTARTS = 3 * DEATHS_TO_FIND_A_LINE  # Of each worker, in one run.
_BUFFERED_BYTES = 32 * 2**20  # Ray Data would otherwise read ahead until the object store is full.


def _configure() -> None:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # Long answers or a slow start may give no record for half an hour. The watchdog tells that from a hang.
    context.execution_no_progress_timeout_s = -1
    context.target_max_block_size = 1  # So that no two chunks are joined.
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=_BUFFERED_BYTES)


class _Pending(Datasource):
    def __init__(self, index: Path, model: str) -> None:
        super().__init__()
        self._read = partial(_blocks, index, model)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        return [ReadTask(self._read, BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None))]


def _blocks(index: Path, model: str) -> Iterator[Any]:
    for chunk in pending_chunks(index, model, CHUNK_LINES):
        yield pyarrow.table({COLUMN: [pickle.dumps(chunk)]})


def answers_of(
    model: BatchModel, index: Path, count: int, local: bool, start_backend: StartBackend
) -> Generator[Answered, None, None]:
    _configure()
    args, device = model.args, resolve_device(model.args)
    placement = plan_placement(args, device, live_nodes())
    spec = engine_spec(args, device, model.folder, model.shape, stage_bundles=placement.stage_bundles)
    capacity = sequences_at_once(args, device)
    wanted = min(args.autoscaling.most_replicas, -(-count // capacity))
    groups = [
        ray.util.placement_group(placement.bundles, placement.strategy)
        for _ in range(_replicas(model.name, placement, wanted, local))
    ]
    places = itertools.cycle(PlacementGroupSchedulingStrategy(group, 0, True) for group in groups)
    chunks_at_once = 1 + 2 * -(-capacity // CHUNK_LINES)  # A chunk holds its thread until its slowest line is done.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    try:
        ray.get([group.ready() for group in groups])
        lines = ray.data.read_datasource(
            _Pending(index, model.name), override_num_blocks=1, num_cpus=0, label_selector=here
        )
        with warnings.catch_warnings(action="ignore"):  # Deprecated, but nothing else gives each actor its own group.
            answers = lines.map_batches(
                BatchWorker,
                batch_size=1,  # A row is a chunk. Ray Data insists on a size where an actor has a GPU.
                fn_constructor_args=(model, device, spec, start_backend),
                compute=ActorPoolStrategy(
                    size=len(groups),
                    max_concurrent_calls_per_actor=chunks_at_once,
                    max_tasks_in_flight_per_actor=chunks_at_once + 1,
                    enable_true_multi_threading=True,
                ),
                ray_remote_args_fn=lambda: {"scheduling_strategy": next(places)},
                max_restarts=MAX_RESTARTS,
                **placement.actor_options,
            )
        for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(pickle.loads, block[COLUMN]):
                if not isinstance(result, Answered):
                    raise EngineError(f"{model.name}: {result}")
                yield result
    except ray.exceptions.RayError as error:
        raise EngineError(
            f"{model.name}: its workers keep failing ({str(error).strip().splitlines()[-1]}). Their logs are in "
            f"{ray_internals.log_folder() / 'serve'}. The same command goes on from here."
        ) from None
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _replicas(name: str, placement: Placement, wanted: int, local: bool) -> int:
    """As many as fit. Where none does, a cluster may yet add a node."""
    nodes = live_nodes() if local else ray_internals.free_resources_by_node()
    if fitting := sum(placement.fits(nodes, copies) for copies in range(1, wanted + 1)):
        return fitting
    if local:
        raise ConfigError(f"{name}: {placement.shortage(nodes)}. Give a larger cluster by --address.")
    tqdm.write(f"{name}: waiting for resources: {placement.shortage(nodes)}.")
    return 1
