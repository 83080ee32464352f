"""An adapter folder that people change by hand and by upload, on a clock that the tests move."""

import shutil

import pytest

from nemoserve import convert
from nemoserve.conversion.adapters.base import Base
from nemoserve.conversion.adapters.catalog import Catalog
from nemoserve.conversion.adapters.store import AdapterStore
from nemoserve.conversion.adapters.uploads import Uploads
from nemoserve.conversion.adapters.views import State
from nemoserve.errors import RefusedError
from tests.references import LORA, LORA_TP2, ZARR, Reference, edit_adapter_weights, pack


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


class Watched:
    def __init__(self, base, tmp_path, configured=(), folder=None, max_rank=64):
        self.now = 0
        self.folder = tmp_path / "adapters"
        self.folder.mkdir(exist_ok=True)
        self.store = AdapterStore(tmp_path / "store", Base.from_folder(base), max_rank)
        self.catalog = Catalog(self.store, dict(configured), folder or str(self.folder), lambda: self.now)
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

    def kept(in_use=()):
        for _ in range(2):
            watched.look(after=1000, in_use=in_use)
        return {folder.name for folder in watched.store.versions.iterdir()}

    assert kept(in_use=[old]) == {old, new}
    assert kept() == {new}
    (watched.folder / "a.nemo").unlink()
    assert watched.settle() == {}
    assert kept() == set()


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
