"""A small simulation of what KubeRay 1.7.0 and Serve do with a RayService that is applied over a running one.

The rules are those of KubeRay's rayservice_controller.go and utils/util.go, and of Serve's REST API.
"""

import copy
from dataclasses import dataclass

import yaml
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeDeploySchema

SERVE_READS_ONCE = ("proxy_location", "http_options", "grpc_options", "controller_options", "tracing_config")


def compared_part(cluster, first_groups=None):
    """The part of a cluster's spec that KubeRay looks at to tell whether it has changed."""
    cluster = copy.deepcopy(cluster)
    cluster["workerGroupSpecs"] = cluster["workerGroupSpecs"][:first_groups]
    for group in cluster["workerGroupSpecs"]:
        for count in ("replicas", "minReplicas", "maxReplicas"):
            del group[count]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        group["template"]["spec"].pop("tolerations", None)
    return cluster


def code_versions(config):
    """A digest of each application, by name. Serve builds an application again when its digest changes."""
    applications = ServeDeploySchema.model_validate(config).applications
    return {application.name: get_app_code_version(application) for application in applications}


@dataclass
class Outcome:
    cluster: dict  # The spec of the RayCluster that serves in the end.
    config: dict  # What Serve goes by there.
    second_cluster: bool
    restarted: set  # Applications that ran before, and start again.


def apply(running, applied):
    """What becomes of the RayService `running` when the manifest `applied` replaces it."""
    old = running["spec"]["rayClusterConfig"]
    new = applied["spec"]["rayClusterConfig"]
    old_config = yaml.safe_load(running["spec"]["serveConfigV2"])
    new_config = yaml.safe_load(applied["spec"]["serveConfigV2"])
    old_versions = code_versions(old_config)
    new_versions = code_versions(new_config)
    staying = old_versions.keys() & new_versions.keys()

    if compared_part(new) == compared_part(old):
        cluster = old  # Not even the fields that were left out of the comparison are copied.
    elif compared_part(new, first_groups=len(old["workerGroupSpecs"])) == compared_part(old):
        cluster = new  # Groups were only added at the end, so the running cluster gets the whole spec.
    elif applied["spec"]["upgradeStrategy"]["type"] == "None":
        cluster = old
    else:
        return Outcome(new, new_config, second_cluster=True, restarted=staying)

    config = {key: value for key, value in new_config.items() if key not in SERVE_READS_ONCE}
    config |= {key: value for key, value in old_config.items() if key in SERVE_READS_ONCE}
    restarted = {name for name in staying if old_versions[name] != new_versions[name]}
    return Outcome(cluster, config, second_cluster=False, restarted=restarted)
