"""Reading a whole serve config. Each case replaces a piece of the default config with a wrong one."""

import pytest
import yaml

from nemoserve.errors import ConfigError
from nemoserve_ray.serve_config import models_of, read_serve_config
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES
from tests.support.default_config import DEFAULT_CONFIG


def mistakes_in(text, folder):
    path = folder / "config.yaml"
    path.write_bytes(text.encode())
    with pytest.raises(ConfigError) as raised:
        models_of(read_serve_config(str(path)))
    return str(raised.value)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("port: 8000", "port: 8000\n  port: 9000", "'port' is given twice"),
        ("  port: 8000", "\tport: 8000", "Line {line} is indented with a tab"),
        ("host: 127", "host:\u00a0127", "Line {line} has a no-break space"),
        ("http_options:", "```yaml\nhttp_options:", "Line {line} is Markdown's code fence"),
    ],
)
def test_damaged_yaml_is_explained(tmp_path, right, wrong, expected):
    line = 1 + DEFAULT_CONFIG.partition(right)[0].count("\n")
    assert expected.format(line=line) in mistakes_in(DEFAULT_CONFIG.replace(right, wrong, 1), tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("http_options", "http_option", "http_option: unknown key. Did you mean 'http_options'?"),
        ("port: 8000", "prot: 8000", "http_options.prot: unknown key. Did you mean 'port'?"),
        ("http_options:", "port: 9000\nhttp_options:", "port: unknown key. Move it under `http_options`."),
        ("    route_prefix", "    model: x\n    route_prefix", "this key belongs under `args`, as `checkpoint`"),
        ("      gpu_fraction", "    gpu_fraction", "applications[1].gpu_fraction: this key belongs under `args`"),
        ("checkpoint: examples", "chekpoint: examples", "Did you mean 'checkpoint'?"),
    ],
)
def test_an_unknown_or_misplaced_key_is_refused_with_advice(tmp_path, right, wrong, expected):
    assert expected in mistakes_in(DEFAULT_CONFIG.replace(right, wrong, 1), tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("port: 8000", "port: eighty", "http_options.port"),
        ("    route_prefix: null\n", "", "Write `route_prefix: null`"),
        (":build_model", ":build_modle", "Did you mean 'nemoserve_ray:build_model'?"),
        ("nemoserve_ray:build_ingress", "other:app", "no request could reach a model"),
        ("name: chat", "name: atlas", "atlas"),
        ("name: chat", "name: my chat", "name: a model needs one"),
    ],
)
def test_a_wrong_value_is_refused(tmp_path, right, wrong, expected):
    assert expected in mistakes_in(DEFAULT_CONFIG.replace(right, wrong, 1), tmp_path)


def test_the_default_config_has_the_switches_that_a_generated_one_gets():
    controller_options = yaml.safe_load(DEFAULT_CONFIG)["controller_options"]
    assert controller_options["runtime_env"]["env_vars"] == LOCAL_SERVE_SWITCHES
