"""Keep the ingress's picture of each model up to date, and Serve's picture of their load."""

import time
from dataclasses import replace
from typing import NamedTuple

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.cluster_report import REMOVED, read_report
from nemoserve_ray.ingress.models.peers import DatedReport, Peers
from nemoserve_ray.ingress.models.phases import DeploymentState, ModelStatus, Phase
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.routing.model_link import ModelLink
from nemoserve_ray.model.deployment_info import PREFILLER, REPLICA, SELFTEST_PREFIX

REFRESH_INTERVAL_S = 1
STALE_AFTER_S = 5


class IngressOverview(NamedTuple):
    """What `/status` says beside the models. The names of the fields are its keys."""

    stale: bool  # Whether Serve's controller has stopped answering.
    age_s: float  # How long ago it last answered.
    ingress_replicas: int


class ServeStatusReader:
    """Owns `models`. Its owner calls `refresh`, `tick` and `exchange_counts` every `REFRESH_INTERVAL_S`."""

    def __init__(self, own_id: str = "", *, only: str | None = None) -> None:
        """`own_id` is this replica's, if the ingress is one of Serve's. `only` is the one model to follow."""
        self.models: dict[str, ServedModel] = {}
        self.host = ""  # The address that Serve listens on.
        self.url = ""  # Where a client on this node reaches the service.
        self._own_id = own_id
        self._only = only
        self._links: dict[str, ModelLink] = {}
        self._replica_watch = ray_internals.ReplicaWatch()
        self._peers = Peers(own_id)
        self.quotas = self._peers.quotas
        self._latest: DatedReport | None = None

    def overview(self) -> IngressOverview:
        age_s = time.monotonic() - self._latest.made_at if self._latest else 0
        return IngressOverview(
            stale=age_s > STALE_AFTER_S, age_s=round(age_s, 1), ingress_replicas=1 + self._peers.live_count
        )

    def tick(self) -> None:
        """Do what must go on while Serve's controller does not answer. This asks nothing of any other process."""
        ingress_replicas = self.overview().ingress_replicas
        for name, model in self.models.items():
            model.peer_counts = self._peers.counts_of(name)
            model.ingress_replicas = ingress_replicas
            model.waiting_tokens = self._links[name].prefills.waiting_tokens
            self._links[name].tick()
            self._update_model(name)

    async def exchange_counts(self) -> None:
        """Tell the other ingress replicas how many requests this one holds, and learn how many they do."""
        peers = self._peers
        counts = {name: model.own_counts._replace(load=self._links[name].load) for name, model in self.models.items()}
        await peers.exchange(counts, self._latest)
        if not peers.leads and peers.leaders_report:
            await self._take_in(peers.leaders_report)
        for name, model in self.models.items():
            others = peers.counts_of(name)
            if model.info:
                self._links[name].report_load(others.load if peers.leads else None)
            if model.info and model.info.prefill:
                self._links[name].report_waiting_tokens(others.waiting_tokens if peers.leads else None)

    async def refresh(self) -> None:
        """Ask Serve's controller for its status, unless another ingress replica does that for all."""
        if self._peers.leads:
            report = await read_report(self._own_id, self._is_followed, self.models)
            await self._take_in(DatedReport(report, time.monotonic()))

    def close(self) -> None:
        """For a process that goes on after its ingress has ended."""
        self._replica_watch.follow({})
        for link in self._links.values():
            link.hang_up()

    async def _take_in(self, dated: DatedReport) -> None:
        """Add, update and remove models to match a report."""
        if self._latest and dated.made_at < self._latest.made_at:
            return
        self._latest = dated
        report = dated.report
        self.host, self.url = report.host, report.url
        self._peers.ids = set(report.ingress_ids) or self._peers.ids

        removed_links = [self._remove_model(name) for name in self.models.keys() - report.models.keys()]
        for name in report.models:
            if name not in self.models:
                self._add_model(name)
            self._update_model(name)
        await self._follow_replicas()
        for link in removed_links:
            await link.close()

    async def _follow_replicas(self) -> None:
        listeners: dict[tuple[str, str], ray_internals.OnReplicas] = {}
        without_prefillers = []
        for name, model in self.models.items():
            link = self._links[name]
            if model.info:
                listeners[REPLICA, name] = link.update_replicas
            if model.info and model.info.prefill:
                listeners[PREFILLER, name] = link.update_prefillers
                link.prefills.max_wait_s = model.info.prefill.max_wait_s
            else:
                without_prefillers.append(link)
        self._replica_watch.follow(listeners)
        for link in without_prefillers:
            await link.forget_prefillers()

    def _update_model(self, name: str) -> None:
        assert self._latest is not None
        state, status = self._latest.report.models[name]
        if (state.running or state.stopping) and (problem := self._why_no_replica_answers(name)):
            state, status = replace(state, running=0, stopping=0), ModelStatus(Phase.STARTING, problem)
        self.models[name].update(state, status)

    def _why_no_replica_answers(self, name: str) -> str | None:
        pool = self._links[name].pool
        if pool.has_a_replica:
            return None
        if self.overview().stale:
            return "it has no replica, and Serve's controller does not answer"
        if problem := pool.why_unreachable:
            return f"the ingress cannot reach its replicas: {problem}. Allow traffic between the cluster's nodes"
        return None

    def _add_model(self, name: str) -> None:
        link = self._links[name] = ModelLink(name, lambda outcome, tokens: model.count_prefill(outcome, tokens))
        model: ServedModel = ServedModel(name, link.call_replica, link.call_converter, link.counted_as_queued)
        self.models[name] = model

    def _remove_model(self, name: str) -> ModelLink:
        self.models.pop(name).update(DeploymentState(), REMOVED)  # This ends the requests that still wait for it.
        return self._links.pop(name)

    def _is_followed(self, name: str) -> bool:
        if self._only:
            return name == self._only
        return not name.startswith(SELFTEST_PREFIX)
