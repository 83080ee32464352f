"""The repository's serve_config.yaml, and changed copies of it, each as YAML text."""

import yaml

from tests.support.references import ATLAS, ROOT

DEFAULT_CONFIG = (ROOT / "serve_config.yaml").read_text()


def one_model_config(**args):
    """Only the ingress and the model `atlas` are kept, and these are its `args` beside the checkpoint."""
    config = yaml.safe_load(DEFAULT_CONFIG)
    config["applications"][1]["args"] = {"checkpoint": str(ATLAS.path)} | args
    del config["applications"][2:]
    return yaml.safe_dump(config)


def default_config_without(key):
    config = yaml.safe_load(DEFAULT_CONFIG)
    del config[key]
    return yaml.safe_dump(config)
