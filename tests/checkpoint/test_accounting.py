"""Every key of a training config is used, known to be harmless, at its default, vouched for, or refused by name."""

import functools
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nemoserve import convert
from nemoserve.checkpoint.accounting import Fate
from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import locate
from nemoserve.conversion.model_plan import plan_model
from nemoserve.conversion.options import ConversionOptions, tokenizer_at
from nemoserve.errors import ConfigError, NemoserveError
from tests.support.references import (
    BRIDGE,
    GENERATIVE,
    MIXTRAL,
    TRAINED,
    ZARR,
    edit_config,
    read_json,
    run_cli,
    set_in_model_section,
)
from tests.support.refused_conversions import assert_refused

FALCON_KEYS = {"new_decoder_architecture": True, "parallel_attention": True}


@pytest.fixture
def with_unknown_keys(tmp_path):
    return edit_config(TRAINED.unpacked(tmp_path / "source"), my_flag=False, my_scale=2.0)


@pytest.mark.parametrize(
    ("reference", "changes", "named"),
    [
        (ZARR, {"name": "megatron_falcon_gpt", "mcore_customization_config": FALCON_KEYS}, "megatron_falcon_gpt"),
        (ZARR, {"mcore_customization_config": {"softmax_scale": 0.05}}, "softmax_scale"),
        (ZARR, {"mcore_customization_config": {"my_scale": 2}}, "mcore_customization_config.my_scale"),
        (ZARR, {"mcore_customization_config": {"rotary_base": 5}}, "mcore_customization_config.rotary_base"),
        (ZARR, {"mcore_customization_config": {"apply_residual_connection_post_layernorm": True}}, "apply_residual"),
        (ZARR, {"openai_gelu": True}, "openai_gelu"),
        (ZARR, {"qk_l2_norm": True}, "qk_l2_norm"),
        (BRIDGE, {"scale_factor": 8}, "scale_factor"),
        (BRIDGE, {"old_context_len": 64}, "old_context_len"),
        (MIXTRAL, {"scale_factor": 8}, "scale_factor"),
        (MIXTRAL, {"rope_scaling": True}, "rope_scaling"),
        (BRIDGE, {"activation_func_tanh_clamp_scale": 2.0}, "activation_func_tanh_clamp_scale"),
        (BRIDGE, {"moe_mlp_glu_interleave_size": 32, "num_moe_experts": 2}, "moe_mlp_glu_interleave_size"),
        (MIXTRAL, {"moe_router_force_load_balancing": True}, "moe_router_force_load_balancing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_changes_the_model_is_refused_by_name(reference, changes, named, tmp_path):
    source = edit_config(reference.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, named, flags=["--model-type", reference.family])


@pytest.mark.parametrize(
    ("reference", "changes"),
    [
        (ZARR, {"mcore_customization_config": FALCON_KEYS}),
        (ZARR, {"rope_scaling": True}),
        (ZARR, {"rotary_percent": 0.5}),
        (MIXTRAL, {"moe_layer_freq": [1, 1]}),
        (MIXTRAL, {"moe_expert_capacity_factor": 1.0}),
        (BRIDGE, {"no_rope_freq": [0, 0]}),
        (BRIDGE, {"moe_router_force_load_balancing": True}),
        (BRIDGE, {"my_setting": None}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else value.name,
)
def test_a_setting_that_did_nothing_in_training_is_not_refused(reference, changes, tmp_path):
    assert reference.logit_error(reference.converted_with(tmp_path, **changes)) < 1e-3


def test_nemo1s_customization_section_counts_as_if_it_stood_at_the_top(tmp_path):
    change = {"layernorm_zero_centered_gamma": True}
    in_section = read_json(ZARR.converted_with(tmp_path / "a", mcore_customization_config=change) / "nemoserve.json")
    at_the_top = read_json(ZARR.converted_with(tmp_path / "b", **change) / "nemoserve.json")
    unchanged = read_json(ZARR.converted_with(tmp_path / "c") / "nemoserve.json")
    assert in_section["tensors"] == at_the_top["tensors"]
    assert in_section["tensors"] != unchanged["tensors"]


def test_all_unknown_keys_are_refused_in_one_message_with_the_way_to_vouch(with_unknown_keys):
    assert_refused(with_unknown_keys, "my_flag=False, my_scale=2.0", "--harmless my_flag --harmless my_scale")


def test_keys_of_both_kinds_are_refused_in_one_message(with_unknown_keys):
    assert_refused(edit_config(with_unknown_keys, use_mup=True), "use_mup=True", "my_flag=False", "harmless_settings")


def test_vouching_for_one_key_leaves_the_other_refused(with_unknown_keys):
    assert_refused(with_unknown_keys, "say so with `--harmless my_scale`", flags=["--harmless", "my_flag"])


def test_vouching_does_not_hide_a_setting_that_is_read(tmp_path):
    source = edit_config(BRIDGE.unpacked(tmp_path / "source"), softmax_scale=0.05)
    out = convert(source, tmp_path / "out", harmless_settings=["softmax_scale"])
    assert read_json(out / "config.json")["megatron"]["softmax_scale"] == 0.05


def test_the_manifest_records_what_was_vouched_for(with_unknown_keys, tmp_path):
    out = convert(with_unknown_keys, tmp_path / "out", harmless_settings=["my_scale", "my_flag"])
    assert read_json(out / "nemoserve.json")["vouched_for"] == {"my_flag": "False", "my_scale": "2.0"}


def test_verify_goes_by_what_was_vouched_for(with_unknown_keys, tmp_path, capsys):
    out = convert(with_unknown_keys, tmp_path / "out", harmless_settings=["my_scale", "my_flag"])
    status, printed = run_cli(capsys, "verify", with_unknown_keys, out)
    assert status == 0, printed
    assert "harmless: my_flag, my_scale" in printed


def test_verify_refuses_an_unknown_key_that_came_after_the_conversion(with_unknown_keys, tmp_path, capsys):
    status, printed = run_cli(capsys, "verify", with_unknown_keys, convert(TRAINED.path, tmp_path / "out"))
    assert status == 1
    assert "my_scale" in printed


def test_one_key_in_place_of_a_list_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="a list of keys"):
        convert(TRAINED.path, tmp_path / "out", harmless_settings="my_flag")


def test_an_override_that_changes_the_model_is_refused_like_a_recorded_value():
    assert_refused(TRAINED.path, "use_mup=True", flags=["--set", "use_mup=true"])


@pytest.mark.parametrize(
    ("reference", "changes", "flags", "warning"),
    [
        (ZARR, {"my_flag": True}, [], "NeMo 1 does not read these settings, so they are left out: my_flag=True"),
        (MIXTRAL, {"moe_expert_capacity_factor": 1.0}, [], "training dropped the tokens"),
        (TRAINED, {}, ["--harmless", "my_flag"], "Vouching for my_flag has no effect"),
    ],
    ids=["never read", "dropped tokens", "needless vouching"],
)
def test_what_converts_with_a_caveat_gets_a_warning(reference, changes, flags, warning, tmp_path, capsys):
    source = edit_config(reference.unpacked(tmp_path / "source"), **changes)
    status, printed = run_cli(capsys, "convert", source, tmp_path / "out", *flags)
    assert status == 0, printed
    assert warning in printed
    assert warning in read_json(tmp_path / "out/nemoserve.json")["notes"][0]


def test_inspect_says_what_became_of_each_key(with_unknown_keys, capsys):
    _, printed = run_cli(capsys, "inspect", with_unknown_keys, "--json", "--harmless=my_flag", "--harmless=my_scale")
    fates = json.loads(printed)["settings"]
    assert fates.keys() == yaml.safe_load((with_unknown_keys / "context/model.yaml").read_text())["config"].keys()
    assert fates["hidden_size"] == {"fate": "used"}
    assert fates["init_method_std"] == {"fate": "harmless", "reason": "initialisation"}
    assert fates["apply_residual_connection_post_layernorm"] == {"fate": "default"}
    assert fates["my_flag"] == {"fate": "vouched for"}


class Subject:
    """A reference whose training config can be changed quickly, without a copy of its files."""

    def __init__(self, reference):
        self._source = locate(str(reference.path))
        self._tokenizer = tokenizer_at(reference.tokenizer)
        text = open_checkpoint(self._source).training_config().text
        self._document = json.dumps(yaml.load(text, yaml.CSafeLoader), default=str)
        self.plan = self.plan_with({})

    def plan_with(self, changes):
        document = json.loads(self._document)
        set_in_model_section(document, changes)
        options = ConversionOptions(training_config=yaml.dump(document, Dumper=yaml.CSafeDumper), **self._tokenizer)
        return plan_model(self._source, options)

    def keys_that_are(self, *fates):
        return sorted(key for key, entry in self.plan.account.items() if entry.fate in fates and "." not in key)


subject_of = functools.cache(Subject)


def output_of(plan):
    targets = plan.weights.targets
    return plan.config, [(each.name, each.source.key, each.shape, each.shift, each.divisor) for each in targets]


def other_values(value):
    """Values of the same kind, which a run could have recorded instead."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value + 1]
    if isinstance(value, list):
        return [[*value, 1]]
    return [True, 3, 0.5, "other"] if value is None else ["other"]


def assert_accounted_for(subject, key, value):
    try:
        plan = subject.plan_with({key: value})
    except NemoserveError:
        return
    if output_of(plan) == output_of(subject.plan):
        entry = plan.account[key]
        is_reported = entry.fate is Fate.NEVER_READ and key in plan.notes[-1]
        assert entry.fate is Fate.HARMLESS or is_reported, (
            f"{key}={value!r} changed nothing, and counts as {entry.fate}"
        )


@settings(max_examples=300)
@given(reference=st.sampled_from(GENERATIVE), data=st.data())
def test_a_changed_key_changes_the_output_or_is_refused_or_is_known_to_be_harmless(reference, data):
    subject = subject_of(reference)
    key = data.draw(st.sampled_from(subject.keys_that_are(Fate.USED, Fate.DEFAULT)))
    value = data.draw(st.sampled_from(other_values(subject.plan.account[key].value)))
    assert_accounted_for(subject, key, value)


@settings(max_examples=60)
@given(
    reference=st.sampled_from(GENERATIVE),
    key=st.from_regex(r"my_[a-z_]{1,12}", fullmatch=True),
    value=st.booleans() | st.integers() | st.text(max_size=5) | st.lists(st.integers(), max_size=2),
)
def test_an_unknown_key_is_refused_by_name_or_else_nemo1_never_read_it(reference, key, value):
    subject = subject_of(reference)
    if subject.plan.training_config.dialect == "NeMo 1":
        assert any(key in note for note in subject.plan_with({key: value}).notes)
    else:
        with pytest.raises(NemoserveError, match=f"--harmless {key}"):
            subject.plan_with({key: value})
