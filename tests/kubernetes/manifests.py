"""Write a config, run `nemoserve manifest` on it, and find the parts of what it prints."""

import contextlib
import io

import yaml

from nemoserve.cli.main import main

BATCH_FLAGS = ["--batch", "/cache/in.jsonl", "/cache/out.jsonl"]
EVERY_FLAG = """--name llm --namespace default --image registry.example/llm:1 --service-account reader --secret hub
    --keys-secret keys --node-selector pool=llm --toleration pool=llm:NoSchedule --resource memory=200Gi
    --resource vpc.amazonaws.com/efa=4 --volume models:/checkpoints:ro --volume scratch:/data""".split()


def write_config(folder, *, ingress=None, top=None, **models):
    """Write a serve config, and return its path.

    `models` is each model's `args`, by its name. `ingress` and `top` are further keys for the ingress's application and
    for the top level.
    """
    applications = [{"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress", **(ingress or {})}]
    for name, args in models.items():
        args = {"checkpoint": "/checkpoints/a.nemo"} | args
        applications.append(
            {"name": name, "import_path": "nemoserve_ray:build_model", "route_prefix": None, "args": args}
        )
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications, **(top or {})}))
    return folder / "config.yaml"


def manifest(*arguments):
    """Run `nemoserve manifest`, and parse the RayService or RayJob that it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["manifest", *map(str, arguments)])
    assert status == 0, "`nemoserve manifest` failed. Its message is in the captured stderr."
    return yaml.safe_load(printed.getvalue())


def cluster_of(resource):
    return resource["spec"].get("rayClusterConfig") or resource["spec"]["rayClusterSpec"]


def groups_of(resource):
    """The worker groups, by name."""
    return {group["groupName"]: group for group in cluster_of(resource)["workerGroupSpecs"]}


def pods_of(resource):
    """The pod template of the head, and then that of each worker group."""
    return [group["template"] for group in (cluster_of(resource)["headGroupSpec"], *groups_of(resource).values())]


def container(pod):
    return pod["spec"]["containers"][0]


def config_of(resource):
    """The serve config that a RayService or a batch's RayJob carries."""
    if resource["kind"] == "RayService":
        return yaml.safe_load(resource["spec"]["serveConfigV2"])
    runtime_env = yaml.safe_load(resource["spec"]["runtimeEnvYAML"])
    return yaml.safe_load(runtime_env["env_vars"]["NEMOSERVE_BATCH_CONFIG"])
