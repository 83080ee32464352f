"""A training config or an override that cannot be read is refused by name."""

import yaml

from tests.support.references import ZARR, edit_config
from tests.support.refused_conversions import MakesFolderWhenLoaded, assert_refused


def test_a_recorded_value_of_the_wrong_type_is_refused(tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), hidden_size="${model.width}")
    assert_refused(source, "hidden_size", "whole number")


def test_an_override_of_the_wrong_type_is_refused():
    assert_refused(ZARR.path, "whole number", flags=["--set", "seq_length=long"])


def test_a_misspelt_override_is_refused_with_the_right_spelling():
    assert_refused(ZARR.path, "Did you mean 'seq_length'", flags=["--set", "seq_lenght=9"])


def test_the_yaml_runs_no_code(tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    (source / "model_config.yaml").write_text(yaml.dump({"num_layers": MakesFolderWhenLoaded(tmp_path / "ran")}))
    assert_refused(source, "not plain YAML")
    assert not (tmp_path / "ran").exists()
