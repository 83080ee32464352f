"""The mistakes that `AsyncEngine` reports before any engine has started."""

import pytest

from nemoserve import AsyncEngine
from nemoserve.errors import ConfigError, EngineError
from tests.support.references import ZARR


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'dtype'"):
        AsyncEngine.from_checkpoint(ZARR.path, dtyp="float32")


def test_a_setting_of_served_models_is_refused():
    with pytest.raises(ConfigError, match="autoscaling is for a served model"):
        AsyncEngine.from_checkpoint(ZARR.path, autoscaling={})


def test_from_hf_dir_refuses_a_folder_with_no_model(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json"):
        AsyncEngine.from_hf_dir(tmp_path)


def test_an_engine_that_has_not_started_says_how_to_start_it():
    with pytest.raises(EngineError, match="async with"):
        AsyncEngine.from_checkpoint(ZARR.path).stats()
