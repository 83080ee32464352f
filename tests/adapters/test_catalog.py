"""An adapter folder that people change by hand and by upload, on a clock that the tests move."""

import errno
import json
import math
import shutil

import pytest

from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.catalog import AdapterCatalog
from nemoserve.adapters.sources import list_sources
from nemoserve.adapters.store import AdapterStore
from nemoserve.adapters.uploads import Uploads
from nemoserve.adapters.views import State
from nemoserve.conversion.manifest import digest_of
from nemoserve.errors import RefusedError
from nemoserve_ray.ingress.models.adapter_directory import AdapterDirectory
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.model.adapter_feed import Snapshot
from tests.adapters.test_values import spoil
from tests.support.references import LORA, LORA_TP2, ZARR, Reference, edit_adapter_weights, pack


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


class Watched:
    def __init__(self, base, tmp_path, configured=(), folder=None, max_rank=64, **engine):
        self.now = 0
        self.folder = tmp_path / "adapters"
        self.folder.mkdir(exist_ok=True)
        self.store = AdapterStore(tmp_path / "store", AdapterBase.from_folder(base), max_rank, **engine)
        self.catalog = AdapterCatalog(self.store, dict(configured), folder or str(self.folder), lambda: self.now)
        self.conversions = 0

    def look(self, after=2, in_use=()):
        self.now += after
        self.catalog.scan()
        while self.catalog.convert_next():
            self.conversions += 1
        self.catalog.collect(in_use)
        return self.catalog.views()

    def settle(self):
        self.look()
        return self.look()

    def sweep(self, after=1000, in_use=()):
        """The versions that are left."""
        for _ in range(2):
            self.look(after, in_use)
        return {folder.name for folder in self.store.versions.iterdir()}

    def ingress(self):
        directory = AdapterDirectory("m", None)
        directory.snapshot = Snapshot(("", 0), "", "", self.catalog.views(), self.catalog.folder_fault)
        return directory

    def refusal(self, name):
        with pytest.raises(ApiError) as raised:
            self.ingress().ready_view(name)
        return raised.value

    def upload(self, name, data):
        uploads = Uploads(self.catalog)
        uploads.write("id", 0, data[:1000])
        uploads.write("id", 1000, data[1000:])
        return uploads.commit("id", name)


@pytest.fixture
def watched(base, tmp_path):
    return Watched(base, tmp_path)


def test_whatever_lands_is_served_under_its_name(watched, base, tmp_path):
    assert watched.settle() == {}
    shutil.copy(LORA.path, watched.folder / "Acme Café.v2.NEMO")
    LORA.unpacked(watched.folder / "unpacked")
    pack(convert(LORA_TP2.path, tmp_path / "peft", base=base), watched.folder / "peft.tar.gz", top="peft", mode="w:gz")
    for stray in ("README.md", ".hidden.nemo", "download.nemo.part"):
        (watched.folder / stray).write_text("not an adapter")
    views = watched.settle()
    assert {name: view.state for name, view in views.items()} == dict.fromkeys(
        ["Acme Café.v2", "unpacked", "peft"], State.READY
    )
    assert views["Acme Café.v2"].version == views["unpacked"].version
    assert LORA_TP2.logit_error(base, watched.store.versions / views["peft"].version) < 1e-3


def test_each_is_converted_once_even_across_a_restart(watched, base, tmp_path):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    views = watched.settle()
    assert (watched.settle(), watched.conversions) == (views, 1)
    restarted = Watched(base, tmp_path)
    assert (restarted.catalog.views(), restarted.settle(), restarted.conversions) == (views, views, 0)
    assert Watched(base, tmp_path, max_rank=4).settle()["a"].state is State.BROKEN


def test_one_file_overwritten_inside_a_folder(watched):
    source = LORA.unpacked(watched.folder / "a")
    before = watched.settle()["a"].version
    edit_adapter_weights(source, lambda state: {key: -value for key, value in state.items()})
    assert watched.look()["a"].version == before
    assert watched.look()["a"].version != before


@pytest.mark.parametrize("copied", [0, 100, 512, 30_000])
def test_a_copy_that_stalls_is_neither_served_nor_broken(copied, watched):
    (watched.folder / "a.nemo").write_bytes(LORA.path.read_bytes()[:copied])
    assert [watched.look(after=10)["a"].state for _ in range(5)] == [State.ARRIVING] * 5
    view = watched.look(after=60)["a"]
    assert (view.state, "truncated" in view.error) == (State.BROKEN, True)
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    assert watched.settle()["a"].state is State.READY


def test_a_folder_is_not_served_until_every_rank_is_there(watched, tmp_path):
    source = LORA_TP2.unpacked(watched.folder / "a")
    (source / "mp_rank_01").rename(tmp_path / "later")
    assert watched.settle()["a"].state is State.ARRIVING
    (tmp_path / "later").rename(source / "mp_rank_01")
    assert watched.settle()["a"].state is State.READY


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"junk" * 999, "not a tar"), (Reference("atlas-json").path.read_bytes(), "architecture")],
    ids=["junk", "other base"],
)
def test_a_broken_replacement_leaves_the_old_version_even_across_a_restart(content, cause, watched, base, tmp_path):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    good = watched.settle()["a"].version
    for name in ("a", "b"):
        (watched.folder / f"{name}.nemo").write_bytes(content)
    for views in (watched.settle(), Watched(base, tmp_path).settle()):
        assert (views["a"].state, views["a"].version, views["b"].state) == (State.READY, good, State.BROKEN)
        assert cause in views["a"].error
        assert cause in views["b"].error


def test_a_name_that_two_sources_claim(base, tmp_path):
    watched = Watched(base, tmp_path, {"a": str(LORA.path)})
    assert watched.settle()["a"].state is State.READY
    shutil.copy(LORA_TP2.path, watched.folder / "a.nemo")
    view = watched.settle()["a"]
    assert (view.state, view.version) == (State.CONFLICT, None)
    assert str(LORA.path) in view.error
    with pytest.raises(RefusedError, match="named in the serve config"):
        watched.upload("a", LORA.path.read_bytes())


def test_old_versions_go_once_nothing_runs_on_them(watched):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    old = watched.settle()["a"].version
    shutil.copy(LORA_TP2.path, watched.folder / "a.nemo")
    new = watched.settle()["a"].version
    assert watched.sweep(in_use=[old]) == {old, new}
    assert watched.sweep() == {new}
    (watched.folder / "a.nemo").unlink()
    assert watched.settle() == {}
    assert watched.sweep() == set()


def test_a_wanted_or_new_adapter_overtakes_a_backlog(watched):
    for name in "abc":
        shutil.copy(LORA.path, watched.folder / f"{name}.nemo")
    watched.catalog.scan()
    shutil.copy(LORA.path, watched.folder / "A-late.nemo")
    for watched.now in (2, 4):
        watched.catalog.scan()
    for _ in range(2):
        watched.catalog.convert_next(wanted=["b"])
    assert {name for name, view in watched.catalog.views().items() if view.version} == {"b", "A-late"}


def test_an_upload_replaces_a_folder_but_only_if_it_is_good(watched):
    LORA.unpacked(watched.folder / "a")
    old = watched.settle()["a"].version
    with pytest.raises(RefusedError, match=r"^the upload is truncated"):
        watched.upload("a", LORA_TP2.path.read_bytes()[:9000])
    assert watched.settle()["a"].version == old
    version, new = watched.upload("a", LORA_TP2.path.read_bytes())
    assert (watched.catalog.views()["a"].version, new) == (version, False)
    assert [path.name for path in watched.folder.iterdir()] == ["a.nemo"]
    assert (watched.settle()["a"].version, watched.conversions) == (version, 1)


def test_an_adapter_dir_on_s3(s3, base, tmp_path):
    watched = Watched(base, tmp_path, folder="s3://models/adapters")
    assert watched.settle() == {}
    s3.put(str(LORA.unpacked(tmp_path / "source")), "models/adapters/a", recursive=True)
    s3.put(str(LORA_TP2.path), "models/adapters/ab.nemo")
    views = watched.settle()
    assert LORA.logit_error(base, watched.store.versions / views["a"].version) < 1e-3
    assert watched.upload("a", LORA_TP2.path.read_bytes()) == (views["ab"].version, False)
    assert s3.find("models") == ["models/adapters/a.nemo", "models/adapters/ab.nemo"]
    assert (watched.settle().keys(), watched.conversions) == ({"a", "ab"}, 2)
    Uploads(watched.catalog).delete("a")
    assert s3.find("models") == ["models/adapters/ab.nemo"]


def test_an_upload_with_a_nan(watched, base, tmp_path):
    adapter = spoil(convert(LORA.path, tmp_path / "peft", base=base), "B", math.nan)
    with pytest.raises(RefusedError, match=r"lora_B\.weight holds a NaN") as raised:
        watched.upload("a", pack(adapter, tmp_path / "a.tar").read_bytes())
    assert raised.value.status == 422


def test_a_version_is_checked_again_for_an_engine_of_another_dtype(watched, base, tmp_path):
    spoil(convert(LORA.path, watched.folder / "a", base=base), "B", 1e6)
    assert watched.settle()["a"].state is State.READY
    narrower = Watched(base, tmp_path, dtype="float16")
    assert narrower.catalog.views() == {}
    assert narrower.settle()["a"].state is State.BROKEN


def store_as_the_first_release(tmp_path, name, folder):
    """Records `folder` as the conversion of the source that has this name."""
    shutil.copytree(folder, tmp_path / "store/versions" / f"old-{name}")
    (source,) = list_sources({}, str(tmp_path / "adapters"))[name]
    record = {"name": name, "stamp": source.stamp, "version": f"old-{name}", "rank": 8}
    (tmp_path / "store/names").mkdir(exist_ok=True)
    (tmp_path / "store/names" / digest_of(name)).write_text(json.dumps(record))


def test_what_the_first_release_stored_is_served_unless_it_holds_a_nan(base, tmp_path):
    for name in ("kept", "replaced", "nan"):
        folder = convert(LORA.path, tmp_path / "adapters" / name, base=base)
        store_as_the_first_release(tmp_path, name, spoil(folder, "B", math.nan) if name == "nan" else folder)
    (tmp_path / "adapters/replaced/adapter_config.json").write_text('{"peft_type": "IA3"}')
    for _ in range(2):
        watched = Watched(base, tmp_path)
        assert not any(view.version == "old-nan" for view in watched.look().values())
        versions = {name: view.version for name, view in watched.look().items()}
        assert versions == {"kept": "old-kept", "replaced": "old-replaced", "nan": None}
        assert "holds a NaN" in watched.catalog.views()["nan"].error


def neighbour(base, tmp_path, **options):
    """Another service with the same cache and model name, and an `adapter_dir` of its own."""
    (tmp_path / "other").mkdir(exist_ok=True)
    return Watched(base, tmp_path, folder=str(tmp_path / "other"), **options)


def test_two_services_keep_each_others_versions_and_records(watched, base, tmp_path):
    other = neighbour(base, tmp_path)
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    shutil.copy(LORA_TP2.path, tmp_path / "other/a.nemo")
    ours, theirs = watched.settle()["a"].version, other.settle()["a"].version
    assert watched.sweep(after=10**6) == {ours, theirs}
    assert other.sweep(after=10**6) == {ours, theirs}
    (tmp_path / "other/a.nemo").unlink()
    other.settle()
    assert other.sweep() == {ours}
    assert Watched(base, tmp_path).catalog.views()["a"].version == ours


def test_a_broken_adapter_is_not_answered_with_another_services_of_that_name(watched, base, tmp_path):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    watched.settle()
    other = neighbour(base, tmp_path)
    (tmp_path / "other/a.nemo").write_bytes(b"junk" * 999)
    assert other.settle()["a"].state is State.BROKEN


def test_a_service_with_a_lower_rank_limit_removes_nothing(watched, base, tmp_path):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    version = watched.settle()["a"].version
    assert Watched(base, tmp_path, max_rank=4).sweep(after=10**6) == {version}


def test_a_replaced_version_stays_while_another_process_runs_on_it(watched, base, tmp_path):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    old = watched.settle()["a"].version
    twin = Watched(base, tmp_path)
    shutil.copy(LORA_TP2.path, watched.folder / "a.nemo")
    new = watched.settle()["a"].version
    twin.sweep(in_use=[old])
    assert watched.sweep() == {old, new}
    twin.sweep()
    assert watched.sweep() == {new}


def test_the_versions_of_a_service_that_is_down_are_kept_for_a_day(watched, base, tmp_path):
    other = neighbour(base, tmp_path)
    shutil.copy(LORA.path, tmp_path / "other/a.nemo")
    version = other.settle()["a"].version
    del other.catalog  # Its lease ends with it.
    assert watched.sweep(after=3600) == {version}
    assert watched.sweep(after=86400) == set()


def test_a_version_that_was_removed_from_the_cache_is_converted_again(watched):
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    version = watched.settle()["a"].version
    shutil.rmtree(watched.store.versions / version)
    assert watched.sweep() == {version}


def test_a_full_disk_is_told_of_and_the_adapter_converts_once_there_is_room(watched, monkeypatch):
    shutil.copy(LORA.path, watched.folder / "old.nemo")
    watched.settle()
    for name in ("old", "new"):
        shutil.copy(LORA_TP2.path, watched.folder / f"{name}.nemo")
    full = shutil.disk_usage(watched.folder)._replace(free=0)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda path: full)
        for seconds in (2, 1000):
            watched.look(), watched.look(seconds)
            refusal = watched.refusal("new")
            assert refusal.status == 503
            assert "Retry-After" in refusal.headers
            assert "Not enough disk space" in str(refusal)
            assert watched.ingress().status()["errors"].keys() == {"old", "new"}
    assert watched.look(after=10)["new"].state is State.READY
    assert watched.ingress().status()["errors"] == {}


@pytest.mark.parametrize(("code", "cause"), [(errno.EACCES, "Permission denied"), (errno.EIO, "Input/output error")])
def test_a_folder_that_cannot_be_read_has_not_lost_its_adapters(code, cause, base, tmp_path, failing):
    watched = Watched(base, tmp_path, {"named": str(tmp_path / "named.nemo")})
    shutil.copy(LORA.path, watched.folder / "a.nemo")
    before = watched.settle()["a"]
    with failing(watched.folder, code):
        shutil.copy(LORA.path, tmp_path / "named.nemo")
        assert watched.settle()["a"] == before
        assert watched.catalog.views()["named"].state is State.READY
        assert watched.refusal("unseen").status == 503
        assert cause in watched.ingress().status()["errors"]["*"]
    watched.look()
    assert watched.refusal("unseen").status == 404


def test_a_subfolder_that_cannot_be_read_holds_up_no_other_adapter(watched, failing):
    LORA.unpacked(watched.folder / "served")
    version = watched.settle()["served"].version
    LORA.unpacked(watched.folder / "new")
    shutil.copy(LORA_TP2.path, watched.folder / "other.nemo")
    with failing(watched.folder / "served", errno.EACCES), failing(watched.folder / "new", errno.EACCES):
        views = watched.settle()
        assert views["served"].version == version
        assert "Permission denied" in views["served"].error
        assert views["other"].state is State.READY
        assert watched.refusal("new").status == 503
    assert watched.settle()["new"].state is State.READY


def test_a_bucket_that_refuses_has_not_lost_its_adapters(s3, gate, base, tmp_path):
    watched = Watched(base, tmp_path, folder="s3://models/adapters")
    s3.put(str(LORA.path), "models/adapters/a.nemo")
    gate.refuse = lambda request: "Range" in request.headers and 403
    watched.settle()
    assert watched.refusal("a").status == 503
    gate.refuse = lambda request: None
    before = watched.look(after=10)
    assert before["a"].state is State.READY
    gate.refuse = lambda request: 403
    assert watched.settle() == before
