"""Read and check a whole serve config: Ray's schema, with nemoserve's `args` inside it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from ray.serve.schema import ServeDeploySchema

from nemoserve.config import ADMIN_KEYS, API_KEYS, IngressArgs, ModelArgs, parse, section_of, unknown_key
from nemoserve.config_hints import COMMON_ENGINE_OPTIONS, our_name_for
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve_ray.model.deployment_info import builder_name
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

_BUILDERS = ("nemoserve_ray:build_ingress", "nemoserve_ray:build_model")
TRITON_SERVICER = "nemoserve_ray.triton_servicer.add_to_server"
# Serve puts the name into those of actors and log files.
_MODEL_NAME = re.compile(r"[\w.-]+")

_PASTED = {
    "\u00a0": "has a no-break space; type a plain one in its place",
    "^ *\t": "is indented with a tab; use spaces",
    "^```": "is Markdown's code fence; remove it",
}


class _StrictLoader(yaml.SafeLoader):
    """YAML lets the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_serve_config(path: str) -> dict[str, Any]:
    if os.path.isdir(path) or (path.lower().endswith(".nemo") and os.path.exists(path)):
        raise ConfigError(f"{path} is no serve config. If it is a checkpoint, try `nemoserve inspect {path}`.")
    try:
        with open(path, encoding="utf-8") as file:  # As `serve run` reads it.
            config = yaml.load(file, _StrictLoader)
    except OSError as error:
        folder = Path(path).parent
        hint = did_you_mean(Path(path).name, os.listdir(folder) if folder.is_dir() else [])
        raise ConfigError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}{_pasting_hint(path)}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must be a mapping with `applications`. Start from nemoserve's serve_config.yaml.")
    return config


def _pasting_hint(path: str) -> str:
    """YAML's own message does not name these, and an editor does not show the first two."""
    for number, line in enumerate(Path(path).read_text("utf-8-sig", "replace").split("\n"), start=1):
        for pattern, advice in _PASTED.items():
            if re.search(pattern, line.partition("#")[0]):
                return f". Line {number} {advice}."
    return ""


def models_of(config: dict[str, Any], *, served: bool = True) -> dict[str, ModelArgs]:
    """Each model's settings by its name. Raises for every mistake that the config shows by itself."""
    mistakes = [*_unknown_keys(ServeDeploySchema, config, ""), *_keys_in(config)]
    applications = config.get("applications")
    entries = [each for each in applications if isinstance(each, dict)] if isinstance(applications, list) else []
    models = {}
    for entry in entries if not mistakes else []:
        try:
            if (model := _model_of(entry)) is not None:
                models[entry["name"]] = model
        except ConfigError as error:
            mistakes.append(f"{entry.get('name', 'default')}: {error}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    parse(ServeDeploySchema, config, "")
    if served and not any(builder_name(entry["import_path"]) == "build_ingress" for entry in entries):
        raise ConfigError(
            f"applications: none has `import_path: {_BUILDERS[0]}`, so no request could reach a model. Add one."
        )
    return models


def _model_of(entry: dict[str, Any]) -> ModelArgs | None:
    import_path = str(entry.get("import_path"))
    builder = builder_name(import_path)
    if builder == "build_ingress":
        parse(IngressArgs, entry.get("args", {}))
        return None
    if builder != "build_model":
        if hint := did_you_mean(import_path, _BUILDERS if "nemo" in import_path.lower() else ()):
            raise ConfigError(f"import_path: {import_path!r} is not a builder of nemoserve.{hint}")
        return None
    if not isinstance(entry.get("name"), str) or not _MODEL_NAME.fullmatch(entry["name"]):
        raise ConfigError("name: a model needs one, made of letters, digits, `.`, `_` and `-`.")
    if entry.get("route_prefix", "/") is not None:
        raise ConfigError("route_prefix: a model is reached through the ingress alone. Write `route_prefix: null`.")
    return parse(ModelArgs, entry.get("args", {}))


def _unknown_keys(schema: type[BaseModel], values: Any, path: str) -> Iterator[str]:
    """Ray ignores keys that it does not know, so a misspelt one would just do nothing."""
    if isinstance(values, list):
        for index, item in enumerate(values):
            yield from _unknown_keys(schema, item, f"{path}[{index}]")
    elif isinstance(values, dict):
        for key, value in values.items():
            place = f"{path}.{key}".lstrip(".")
            if key not in schema.model_fields and "args" in schema.model_fields and (home := _place_in_args(str(key))):
                yield f"{place}: this key belongs {home}."
            elif key not in schema.model_fields:
                yield unknown_key(place, str(key), schema)
            elif section := section_of(schema, key):
                yield from _unknown_keys(section, value, place)


def _place_in_args(key: str) -> str | None:
    ours = our_name_for(key)
    if ours in ModelArgs.model_fields or ours in IngressArgs.model_fields:
        return "under `args`" if ours == key else f"under `args`, as `{ours}`"
    return "under `engine`, in `args`" if ours in COMMON_ENGINE_OPTIONS else None


def _keys_in(value: Any) -> Iterator[str]:
    """Serve shows its config to whoever asks for its status."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key in (API_KEYS, ADMIN_KEYS):
            yield f"{key}: keys do not belong in the config. Set it in the environment that Ray is started in."
        yield from _keys_in(inner)


def single_model_config(
    name: str, args: dict[str, Any], host: str, port: int, grpc_port: int | None = None, **ingress_args: Any
) -> dict[str, Any]:
    given = {key: value for key, value in args.items() if value not in (None, {}, [])}
    return {
        "http_options": {"host": host, "port": port},
        **({"grpc_options": {"port": grpc_port, "grpc_servicer_functions": [TRITON_SERVICER]}} if grpc_port else {}),
        "controller_options": {"runtime_env": {"env_vars": LOCAL_SERVE_SWITCHES}},
        "applications": [
            {
                "name": "nemoserve-ingress" if name == "nemoserve" else "nemoserve",
                "import_path": _BUILDERS[0],
                "args": ingress_args,
            },
            {"name": name, "import_path": _BUILDERS[1], "route_prefix": None, "args": given},
        ],
    }
