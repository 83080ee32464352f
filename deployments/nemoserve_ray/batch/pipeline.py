"""Send one model's pending lines through Ray Data, on as many replica groups as there is room for."""

import itertools
import logging
import math
import pickle
import warnings
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

import pyarrow
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tqdm import tqdm

from nemoserve.batch.index import pending_chunks
from nemoserve.batch.models import BatchModel
from nemoserve.batch.poison_lines import DEATHS_TO_FIND_A_LINE
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.options import engine_spec, sequences_at_once
from nemoserve.errors import ConfigError, EngineError
from nemoserve_ray import ray_internals
from nemoserve_ray.batch.worker import COLUMN, AnsweredChunk, BatchWorker
from nemoserve_ray.cluster_probe import live_nodes
from nemoserve_ray.model.placement import Placement, plan_placement

CHUNK_LINES = 32
MAX_RESTARTS = 3 * DEATHS_TO_FIND_A_LINE  # Of each worker, in one run.
_BUFFERED_BYTES = 32 * 2**20  # Ray Data would otherwise read ahead until the object store is full.


def _configure_ray_data() -> None:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # Long answers or a slow start may give no record for half an hour. The watchdog tells that from a hang.
    context.execution_no_progress_timeout_s = -1
    context.target_max_block_size = 1  # So that no two chunks are joined.
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=_BUFFERED_BYTES)


class _PendingLines(Datasource):
    """One task that reads the batch's index, and yields a block for each chunk of lines."""

    def __init__(self, index: Path, model: str) -> None:
        super().__init__()
        self._read = partial(_blocks, index, model)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: object, **__: object) -> list[ReadTask]:
        return [ReadTask(self._read, BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None))]


def _blocks(index: Path, model: str) -> Iterator[pyarrow.Table]:
    for chunk in pending_chunks(index, model, CHUNK_LINES):
        yield pyarrow.table({COLUMN: [pickle.dumps(chunk)]})


def answer_pending_lines(
    model: BatchModel, index: Path, line_count: int, is_local: bool, starter: EngineStarter
) -> Generator[AnsweredChunk, None, None]:
    """Yield chunks as they are answered, in any order. `is_local` says that the batch started Ray itself."""
    _configure_ray_data()
    device = resolve_device(model.args)
    placement = plan_placement(model.args, device, live_nodes())
    useful_replicas = math.ceil(line_count / sequences_at_once(model.args, device))
    wanted = min(model.args.autoscaling.effective_max_replicas, useful_replicas)
    replicas = _replicas_that_fit(model.name, placement, wanted, is_local)
    groups = [ray.util.placement_group(placement.bundles, placement.strategy) for _ in range(replicas)]
    try:
        ray.get([group.ready() for group in groups])
        answers = _through_workers(_read_lines(index, model.name), model, placement, groups, starter)
        for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(pickle.loads, block[COLUMN]):
                if not isinstance(result, AnsweredChunk):
                    raise EngineError(f"{model.name}: {result}")
                yield result
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise EngineError(
            f"{model.name}: its workers keep failing ({last_line}). Their logs are in "
            f"{ray_internals.log_folder() / 'serve'}. The same command goes on from here."
        ) from None
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _read_lines(index: Path, model_name: str) -> Dataset:
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # The index is on its disk.
    source = _PendingLines(index, model_name)
    return ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0, label_selector=this_node)


def _through_workers(
    lines: Dataset, model: BatchModel, placement: Placement, groups: list[PlacementGroup], starter: EngineStarter
) -> Dataset:
    """Map the lines to their records, with one `BatchWorker` in each placement group."""
    device = resolve_device(model.args)
    spec = engine_spec(
        model.args, device, model.folder, model.shape, stage_bundles=placement.stage_bundles, url=model.url
    )
    # A chunk holds its thread until its slowest line is done, so it takes spare ones to keep the engine full.
    chunks_to_fill_engine = math.ceil(sequences_at_once(model.args, device) / CHUNK_LINES)
    chunks_at_once = 2 * chunks_to_fill_engine + 1
    strategies = itertools.cycle(
        PlacementGroupSchedulingStrategy(
            group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
        )
        for group in groups
    )
    # `ray_remote_args_fn` is deprecated, but nothing else gives each actor its own group.
    with warnings.catch_warnings(action="ignore"):
        return lines.map_batches(
            BatchWorker,
            batch_size=1,  # A row is a chunk. Ray Data insists on a size where an actor has a GPU.
            fn_constructor_args=(model, device, spec, starter),
            compute=ActorPoolStrategy(
                size=len(groups),
                max_concurrent_calls_per_actor=chunks_at_once,
                max_tasks_in_flight_per_actor=chunks_at_once + 1,
                enable_true_multi_threading=True,
            ),
            ray_remote_args_fn=lambda: {"scheduling_strategy": next(strategies)},
            max_restarts=MAX_RESTARTS,
            **placement.actor_options,
        )


def _replicas_that_fit(name: str, placement: Placement, wanted: int, is_local: bool) -> int:
    """As many as there is room for. Where there is none, one is asked for, since a cluster may yet add a node."""
    nodes = live_nodes() if is_local else ray_internals.free_resources_by_node()
    for copies in range(wanted, 0, -1):
        if placement.fits(nodes, copies):
            return copies
    if is_local:
        raise ConfigError(f"{name}: {placement.shortage(nodes)}. Give a larger cluster by --address.")
    tqdm.write(f"{name}: waiting for resources: {placement.shortage(nodes)}.")
    return 1
