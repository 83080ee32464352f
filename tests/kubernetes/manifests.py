"""Write a config, run `nemoserve manifest` on it, and find the parts of what it prints."""

import contextlib
import io

import yaml

from nemoserve.cli.main import main


def write_config(folder, *, ingress=None, top=None, **models):
    applications = [{"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress", **(ingress or {})}]
    for name, args in models.items():
        args = {"checkpoint": "/checkpoints/a.nemo"} | args
        applications.append(
            {"name": name, "import_path": "nemoserve_ray:build_model", "route_prefix": None, "args": args}
        )
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications, **(top or {})}))
    return folder / "config.yaml"


def manifest(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["manifest", *map(str, words)]) == 0
    return yaml.safe_load(printed.getvalue())


def cluster_of(resource):
    return resource["spec"].get("rayClusterConfig") or resource["spec"]["rayClusterSpec"]


def groups_of(resource):
    return {group["groupName"]: group for group in cluster_of(resource)["workerGroupSpecs"]}


def pods_of(resource):
    return [group["template"] for group in (cluster_of(resource)["headGroupSpec"], *groups_of(resource).values())]


def container(pod):
    return pod["spec"]["containers"][0]


def config_of(resource):
    if resource["kind"] == "RayService":
        return yaml.safe_load(resource["spec"]["serveConfigV2"])
    return yaml.safe_load(yaml.safe_load(resource["spec"]["runtimeEnvYAML"])["env_vars"]["NEMOSERVE_BATCH_CONFIG"])
