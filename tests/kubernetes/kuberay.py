"""What KubeRay 1.7.0 and Serve do with a RayService that is applied over a running one, as a small model.

The rules are those of KubeRay's rayservice_controller.go and utils/util.go, and of Serve's REST API.
"""

import copy
from dataclasses import dataclass

import yaml
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeDeploySchema

SERVE_READS_ONCE = ("proxy_location", "http_options", "grpc_options", "controller_options", "tracing_config")


def compared(cluster, first_groups=None):
    """The part of a cluster's spec that KubeRay looks at to tell whether it has changed."""
    cluster = copy.deepcopy(cluster)
    cluster["workerGroupSpecs"] = cluster["workerGroupSpecs"][:first_groups]
    for group in cluster["workerGroupSpecs"]:
        for count in ("replicas", "minReplicas", "maxReplicas"):
            del group[count]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        group["template"]["spec"].pop("tolerations", None)
    return cluster


def versions(config):
    """Serve builds an application again when this changes."""
    return {each.name: get_app_code_version(each) for each in ServeDeploySchema.model_validate(config).applications}


@dataclass
class Outcome:
    cluster: dict  # The spec of the RayCluster that serves in the end.
    config: dict  # What Serve goes by there.
    second_cluster: bool
    restarted: set  # Applications that ran before, and start again.


def apply(running, applied):
    old, new = (each["spec"]["rayClusterConfig"] for each in (running, applied))
    old_config, new_config = (yaml.safe_load(each["spec"]["serveConfigV2"]) for each in (running, applied))
    before, after = versions(old_config), versions(new_config)
    staying = before.keys() & after.keys()

    if compared(new) == compared(old):
        cluster = old  # Not even the fields that were left out of the comparison are copied.
    elif compared(new, first_groups=len(old["workerGroupSpecs"])) == compared(old):
        cluster = new  # Groups were only added at the end, so the running cluster gets the whole spec.
    elif applied["spec"]["upgradeStrategy"]["type"] == "None":
        cluster = old
    else:
        return Outcome(new, new_config, second_cluster=True, restarted=staying)

    config = {key: value for key, value in new_config.items() if key not in SERVE_READS_ONCE}
    config |= {key: value for key, value in old_config.items() if key in SERVE_READS_ONCE}
    restarted = {name for name in staying if before[name] != after[name]}
    return Outcome(cluster, config, second_cluster=False, restarted=restarted)
