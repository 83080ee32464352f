"""Read, check and write a whole serve config: Ray's schema, with nemoserve's `args` inside it."""

import os
import re
from collections.abc import Hashable, Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel
from ray.serve.schema import ServeDeploySchema

from nemoserve.config import ADMIN_KEYS, API_KEYS, IngressArgs, ModelArgs, parse
from nemoserve.config_hints import COMMON_ENGINE_OPTIONS, our_name_for, pasting_hint
from nemoserve.config_parsing import section_schema, unknown_key_message
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve_ray.model.deployment_info import builder_name
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

TRITON_SERVICER = "nemoserve_ray.triton_servicer.add_to_server"
_INGRESS_BUILDER = "nemoserve_ray:build_ingress"
_MODEL_BUILDER = "nemoserve_ray:build_model"
# Serve puts the name into those of actors and log files.
_MODEL_NAME = re.compile(r"[\w.-]+")


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a key that is given twice. PyYAML's own loaders let the last one win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_serve_config(path: str) -> JsonObject:
    """Read the YAML of a serve config. What it says is not checked here, but by `models_of`."""
    if os.path.isdir(path) or (path.lower().endswith(".nemo") and os.path.exists(path)):
        raise ConfigError(f"{path} is no serve config. If it is a checkpoint, try `nemoserve inspect {path}`.")
    try:
        with open(path, encoding="utf-8") as file:  # As `serve run` reads it.
            config = yaml.load(file, _UniqueKeyLoader)
    except OSError as error:
        folder = Path(path).parent
        neighbours = os.listdir(folder) if folder.is_dir() else []
        raise ConfigError(f"Cannot read {path}: {error.strerror}.{did_you_mean(Path(path).name, neighbours)}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not valid YAML: {cause}{pasting_hint(Path(path).read_bytes())}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must be a mapping with `applications`. Start from nemoserve's serve_config.yaml.")
    return config


def models_of(config: JsonObject, *, served: bool = True) -> dict[str, ModelArgs]:
    """Return each model's `args` by its name, or raise ConfigError for the mistakes that the config shows by itself.

    A config that is `served` must have an ingress too. One that only names the models of a batch needs none.
    """
    key_mistakes = [*_unknown_key_mistakes(ServeDeploySchema, config, ""), *_api_key_mistakes(config)]
    if key_mistakes:
        raise ConfigError("\n".join(key_mistakes))

    applications = _applications_of(config)
    models = {}
    mistakes = []
    for application in applications:
        try:
            model_args = _parse_application(application)
        except ConfigError as error:
            mistakes.append(f"{application.get('name', 'default')}: {error}")
            continue
        if model_args is not None:
            models[application["name"]] = model_args
    if mistakes:
        raise ConfigError("\n".join(mistakes))

    parse(ServeDeploySchema, config, "")
    builders = [builder_name(application["import_path"]) for application in applications]
    if served and "build_ingress" not in builders:
        raise ConfigError(
            f"applications: none has `import_path: {_INGRESS_BUILDER}`, so no request could reach a model. Add one."
        )
    return models


def _applications_of(config: JsonObject) -> list[JsonObject]:
    """Leave out whatever is not a mapping. Ray's schema reports that later."""
    applications = config.get("applications")
    if not isinstance(applications, list):
        return []
    return [application for application in applications if isinstance(application, dict)]


def _parse_application(application: JsonObject) -> ModelArgs | None:
    """Check one entry of `applications`, and return its `args` if it is a model."""
    import_path = str(application.get("import_path"))
    builder = builder_name(import_path)
    if builder == "build_ingress":
        parse(IngressArgs, application.get("args", {}))
        return None
    if builder != "build_model":
        _refuse_misspelt_builder(import_path)
        return None

    name = application.get("name")
    if not isinstance(name, str) or not _MODEL_NAME.fullmatch(name):
        raise ConfigError("name: a model needs one, made of letters, digits, `.`, `_` and `-`.")
    if application.get("route_prefix", "/") is not None:
        raise ConfigError("route_prefix: a model is reached through the ingress alone. Write `route_prefix: null`.")
    return parse(ModelArgs, application.get("args", {}))


def _refuse_misspelt_builder(import_path: str) -> None:
    """A config may hold the user's own applications too, so only a near miss of one of ours is a mistake."""
    if "nemo" not in import_path.lower():
        return
    hint = did_you_mean(import_path, (_INGRESS_BUILDER, _MODEL_BUILDER))
    if hint:
        raise ConfigError(f"import_path: {import_path!r} is not a builder of nemoserve.{hint}")


def _unknown_key_mistakes(schema: type[BaseModel], values: object, path: str) -> Iterator[str]:
    """Ray ignores keys that it does not know, so a misspelt one would just do nothing."""
    if isinstance(values, list):
        for index, item in enumerate(values):
            yield from _unknown_key_mistakes(schema, item, f"{path}[{index}]")
    elif isinstance(values, dict):
        for key, value in values.items():
            key_path = f"{path}.{key}".lstrip(".")
            if key not in schema.model_fields:
                yield _misplaced_or_unknown(key_path, str(key), schema)
            elif section := section_schema(schema, key):
                yield from _unknown_key_mistakes(section, value, key_path)


def _misplaced_or_unknown(key_path: str, key: str, schema: type[BaseModel]) -> str:
    """A key that Ray does not know in an application is often one of ours that is indented too little."""
    is_application = "args" in schema.model_fields
    if is_application:
        our_key = our_name_for(key)
        if our_key in ModelArgs.model_fields or our_key in IngressArgs.model_fields:
            renamed = "" if our_key == key else f", as `{our_key}`"
            return f"{key_path}: this key belongs under `args`{renamed}."
        if our_key in COMMON_ENGINE_OPTIONS:
            return f"{key_path}: this key belongs under `engine`, in `args`."
    return unknown_key_message(key_path, key, schema)


def _api_key_mistakes(value: object) -> Iterator[str]:
    """Find API keys anywhere in the config. Serve shows its config to whoever asks for its status."""
    if isinstance(value, list):
        for item in value:
            yield from _api_key_mistakes(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in (API_KEYS, ADMIN_KEYS):
                yield f"{key}: keys do not belong in the config. Set it in the environment that Ray is started in."
            yield from _api_key_mistakes(item)


def single_model_config(
    name: str, args: JsonObject, host: str, port: int, grpc_port: int | None = None, **ingress_args: object
) -> JsonObject:
    """Make the serve config of an ingress and one model. Those of the model's `args` that are empty are left out."""
    ingress = {
        "name": "nemoserve-ingress" if name == "nemoserve" else "nemoserve",  # It must differ from the model's.
        "import_path": _INGRESS_BUILDER,
        "args": ingress_args,
    }
    model = {
        "name": name,
        "import_path": _MODEL_BUILDER,
        "route_prefix": None,
        "args": {key: value for key, value in args.items() if value not in (None, {}, [])},
    }
    config: JsonObject = {"http_options": {"host": host, "port": port}}
    if grpc_port:
        config["grpc_options"] = {"port": grpc_port, "grpc_servicer_functions": [TRITON_SERVICER]}
    config["controller_options"] = {"runtime_env": {"env_vars": LOCAL_SERVE_SWITCHES}}
    config["applications"] = [ingress, model]
    return config
