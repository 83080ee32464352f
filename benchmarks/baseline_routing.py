"""An ingress that routes two models by simpler rules than nemoserve's, for benchmarks to compare with."""

import uuid

from ray import serve

from nemoserve.json_types import JsonObject
from nemoserve_ray import applications
from nemoserve_ray.ingress.deployment import Ingress
from nemoserve_ray.ingress.routing.affinity import NO_KEY

# The names of those models. Serve's default takes the less busy of two replicas, so with two it is the first rule.
BY_LOAD = "default"
AT_RANDOM = "random"
INGRESS_WITH_BASELINES = {"import_path": "benchmarks.baseline_routing:build_ingress"}


class IngressWithBaselines(Ingress):
    async def _tick(self) -> None:
        await super()._tick()
        models = self._status_reader.models
        if BY_LOAD in models:
            models[BY_LOAD].key_chooser.key_for = lambda *_: NO_KEY
        if AT_RANDOM in models:
            models[AT_RANDOM].key_chooser.key_for = lambda *_: uuid.uuid4().hex


def build_ingress(args: JsonObject) -> serve.Application:
    applications.Ingress = IngressWithBaselines
    try:
        return applications.build_ingress(args)
    finally:
        applications.Ingress = Ingress
