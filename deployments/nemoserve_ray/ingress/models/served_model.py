"""The ingress's picture of one model: its deployment, its adapters, and the counts of its requests."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, nullcontext

from nemoserve.config import ModelArgs
from nemoserve.protocol.calls import Call, Frame
from nemoserve_ray.ingress.models.adapter_directory import AdapterDirectory, CallConverter
from nemoserve_ray.ingress.models.phases import DeploymentState, ModelStatus, Phase
from nemoserve_ray.ingress.models.request_counts import RequestCounts, sum_counts
from nemoserve_ray.ingress.models.request_queue import RequestQueue
from nemoserve_ray.ingress.models.versions import ModelVersions
from nemoserve_ray.ingress.routing.affinity import AffinityKeyChooser
from nemoserve_ray.metrics import RequestMetrics
from nemoserve_ray.model.deployment_info import DeploymentInfo

CallReplica = Callable[[Call], AsyncGenerator[Frame, None]]
"""Sends a call to one of a model's replicas, and gives the frames of its answer."""

_DEFAULT_ARGS = ModelArgs(checkpoint="none")


class ServedModel:
    """One model as one ingress replica sees it. It reaches the cluster only through the functions that it is given.

    `counted_as_queued` makes Serve's autoscaler count a request that waits in the ingress.
    """

    def __init__(
        self,
        name: str,
        call_replica: CallReplica,
        call_converter: CallConverter,
        counted_as_queued: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.name = name
        self.created = int(time.time())
        self.call_replica = call_replica
        self.state = DeploymentState()
        self.status = ModelStatus(Phase.PREPARING)
        self.adapters = AdapterDirectory(name, call_converter)
        self.versions = ModelVersions(name, call_converter)
        self.queue = RequestQueue(self, counted_as_queued)
        self.key_chooser = AffinityKeyChooser()
        self.metrics = RequestMetrics(name)
        self.retried = 0  # Requests that were sent again after their replica was lost.
        self.resumed = 0  # Streams that another replica continued.
        self.waiting_tokens = 0  # For prefillers, as of the last tick.
        self._prefills: Counter[str] = Counter()  # By outcome.
        self._prefilled_tokens = 0
        self.peer_counts = RequestCounts()  # What the other replicas of the ingress last reported.
        self.ingress_replicas = 1

    def update(self, state: DeploymentState, status: ModelStatus) -> None:
        """Take in news from the cluster."""
        self.state = state
        self.status = status
        self.adapters.enable(state.info is not None and state.info.has_adapters)
        self.versions.record = state.record
        self.versions.fault = state.follow_fault
        self.versions.follows = state.info is not None and state.info.follows
        if state.record:
            self.metrics.set_version(state.record[state.record.serving])
        if state.info:
            self.queue.mark_deployed()
        self.tick()

    def tick(self) -> None:
        """Call this about once a second, whether or not there is news of the model."""
        self.queue.tick()
        self.metrics.send_counts()
        # Each ingress replica reports only its share of the queue, so that their gauges add up.
        own_share = self.queue.in_flight / max(1, self.total_counts.in_flight)
        self.metrics.set_gauges(
            can_answer=self.can_answer,
            replicas=self.state.running,
            in_flight=self.queue.in_flight,
            queued=self.queue.queued * own_share,
        )
        self.metrics.set_prefill_gauges(self.state.prefill.running, self.waiting_tokens)

    def count_prefill(self, outcome: str, moved_tokens: int) -> None:
        self._prefills[outcome] += 1
        self._prefilled_tokens += moved_tokens
        self.metrics.count_prefill(outcome, moved_tokens)

    @property
    def info(self) -> DeploymentInfo | None:
        """The settings of the deployed version, or None while there is none."""
        return self.state.info

    @property
    def request_limits(self) -> DeploymentInfo | ModelArgs:
        """Where to read `max_wait_s`, `max_queued_requests` and `max_retries`. The defaults hold until deployment."""
        return self.state.info or _DEFAULT_ARGS

    @property
    def adapters_are_known(self) -> bool:
        """Its replicas may answer before its Converter has listed the adapters."""
        return self.info is not None and (not self.adapters.enabled or self.adapters.snapshot is not None)

    @property
    def can_answer(self) -> bool:
        """Whether the model has a replica, or may scale to zero and would be woken by a request."""
        if not self.adapters_are_known:
            return False
        if self.status.phase is Phase.READY:
            return True
        scales_to_zero = self.info is not None and self.info.min_replicas == 0
        return scales_to_zero and self.status.phase in (Phase.IDLE, Phase.STARTING, Phase.WAITING_FOR_RESOURCES)

    @property
    def own_counts(self) -> RequestCounts:
        """The counts of this ingress replica alone."""
        return RequestCounts(
            in_flight=self.queue.in_flight,
            base_in_flight=self.queue.base_in_flight,
            retried=self.retried,
            resumed=self.resumed,
            adapter_hits=self.adapters.hits,
            adapter_misses=self.adapters.misses,
            waiting_tokens=self.waiting_tokens,
            prefilled=self._prefills["moved"],
            prefilled_tokens=self._prefilled_tokens,
            not_prefilled=self._prefills["no_room"] + self._prefills["failed"],
        )

    @property
    def total_counts(self) -> RequestCounts:
        """The counts of all the ingress's replicas together."""
        return sum_counts([self.own_counts, self.peer_counts])
