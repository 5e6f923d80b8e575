"""Today's code keeps the promises of every release that scripts/record_release.py recorded."""

import importlib
import inspect
import io
import json
import operator
import pickle
import pickletools
import runpy
import zipfile
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.processes import ROOT

recorder = SimpleNamespace(**runpy.run_path(ROOT / "scripts/record_release.py"))
RELEASES = {
    path.parent: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(recorder.RELEASES.glob("*/release.json"))
}
# The changelog has these. The manual shows them only as `tfops.scan` and so on, which still work.
MOVED = {
    ("torch_tfops.tensor_array", name): "torch_tfops.loops"
    for name in ("foldl", "foldr", "map_fn", "scan", "while_loop")
}
# These must load under `torch.load`'s default.
WEIGHTS_ONLY = "segments", "state_dicts"


def each_recorded(section):
    cases = [
        pytest.param(folder, name, recorded, id=f"{folder.name}-{name}")
        for folder, release in RELEASES.items()
        for name, recorded in release.get(section, {}).items()
    ]
    return pytest.mark.parametrize(("folder", "name", "recorded"), cases)


def need_dependencies_of(name):
    if "pyg" in name.split("."):
        pytest.importorskip("torch_geometric")
    if name == "convert":
        pytest.importorskip("tensorflow")


def takes_the_same_calls(old, new):
    """Whether `new` has the parameters of `old`, and besides them only optional ones."""
    old, new = (inspect.signature(function).parameters for function in (old, new))

    def is_kept(place, was):
        now = new.get(was.name)
        return (
            now is not None
            and (was.default is was.empty or repr(now.default) == repr(was.default))
            and (
                now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
                if was.kind == was.KEYWORD_ONLY
                else now.kind == was.kind
                and (was.kind == was.VAR_KEYWORD or list(new).index(was.name) == place)
            )
        )

    return all(is_kept(*pair) for pair in enumerate(old.values())) and all(
        now.default is not now.empty or now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        for name, now in new.items()
        if name not in old
    )


def stub(parameters):
    return eval(f"lambda {parameters}: None")


def assert_same(found, wanted, where):
    if isinstance(wanted, dict):
        assert found["dtype"] == wanted["dtype"], where
        values = (torch.tensor(tensor["values"]) for tensor in (found, wanted))
        # Another processor or torch may round a whole model differently.
        assert_close(*values, rtol=1e-5, atol=1e-4, msg=lambda message: f"{where}\n{message}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), where
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, where)
    else:
        assert found == wanted, where


def assert_behaves(name, it, outcomes):
    for expression, wanted in outcomes:
        assert_same(recorder.outcome(expression, it), wanted, f"{name}: {expression}")


def paths_in(file):
    """Our classes and functions that a file of `torch.save` names."""
    with zipfile.ZipFile(file) as archive:
        [data] = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    names = [argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"]
    return {name.replace(" ", ".") for name in names if name.startswith("torch_tfops")}


def unpinned(paths):
    pinned = {path for f in RELEASES for file in f.glob("*.pt") for path in paths_in(file)}
    return {path for path in paths if not recorder.is_public(path)} - pinned


def test_the_first_release_is_recorded():
    modules = RELEASES[recorder.RELEASES / "1"]["signatures"]
    assert {"torch_tfops.distributed", "torch_tfops.pyg", "torch_tfops.segment"} <= set(modules)


def test_each_release_has_a_version_of_its_own_in_the_changelog():
    versions = [release["version"] for release in RELEASES.values()]
    assert len(set(versions)) == len(versions)
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert all(f"## {version}\n" in changelog for version in [*versions, tfops.__version__])


@pytest.mark.parametrize(("module", "name"), [("_scans", "scan"), ("_while", "while_loop")])
def test_a_loop_function_that_an_earlier_release_pickled(module, name):
    stored = f"ctorch_tfops.tensor_array.{module}\n{name}\n."
    assert pickle.loads(stored.encode()) is getattr(tfops, name)


@each_recorded("signatures")
def test_modules_and_signatures(folder, name, recorded):
    need_dependencies_of(name)
    for path, parameters in recorded.items():
        module = importlib.import_module(MOVED.get((name, path), name))
        assert path.partition(".")[0] in module.__all__
        item = operator.attrgetter(path)(module)
        if parameters is not None:
            assert takes_the_same_calls(stub(parameters), item), f"{path} took ({parameters})"


@pytest.mark.parametrize(
    ("parameters", "is_compatible"),
    [
        ("a, b=1, *, c=2", True),
        ("a=0, b=1, d=3, *, e=4, c=2", True),
        ("a, b=1, c=2, **others", True),
        ("x, b=1, *, c=2", False),
        ("a, d=3, b=1, *, c=2", False),
        ("a, b=True, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, /, b=1, *, c=2", False),
        ("a, b=1", False),
        ("a, b=1, *, c=2, d", False),
    ],
)
def test_which_changes_to_a_signature_are_allowed(parameters, is_compatible):
    assert takes_the_same_calls(stub("a, b=1, *, c=2"), stub(parameters)) == is_compatible


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_schemas(folder):
    for text in RELEASES[folder]["schemas"]:
        old = torch._C.parse_schema(text)
        op = getattr(torch.ops.tfops, old.name.removeprefix("tfops::"))
        new = getattr(op, old.overload_name or "default")._schema
        assert new.is_backward_compatible_with(old), f"{new} was {old}"


@each_recorded("pickles")
def test_saved_objects(folder, name, recorded):
    need_dependencies_of(name)
    loaded = torch.load(folder / f"{name}.pt", weights_only=name in WEIGHTS_ONLY)
    for case, outcomes in recorded.items():
        assert_behaves(case, loaded[case], outcomes)


@each_recorded("programs")
def test_saved_programs(folder, name, recorded):
    saved_by = RELEASES[folder]["torch"]
    if torch.__version__ < saved_by.rpartition(".")[0]:
        pytest.skip(f"torch need not load a program that the later torch {saved_by} saved")
    assert_behaves(name, torch.export.load(folder / f"{name}.pt2"), recorded)


@each_recorded("sources")
def test_written_models(folder, name, recorded):
    assert_behaves(name, recorder.load_source(folder / name), recorded)


@pytest.mark.parametrize("group", recorder.PICKLES)
def test_new_pickles_name_only_paths_that_last(group):
    need_dependencies_of(group)
    file = io.BytesIO()
    torch.save([it for it, _ in recorder.PICKLES[group]().values()], file)
    assert not unpinned(paths_in(file))


@pytest.mark.parametrize("module", recorder.public_modules())
def test_public_classes_have_paths_that_last(module):
    """A new class sets `__module__` to the public module that exports it."""
    need_dependencies_of(module)
    classes = recorder.public_classes([module])
    assert not unpinned({f"{cls.__module__}.{cls.__qualname__}" for cls in classes})
