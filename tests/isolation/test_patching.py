import importlib
import importlib.util
import inspect
import pickle
import sys
from types import ModuleType

import pytest

from dasktrain.isolation.patches import patching


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Returns a function that makes a fresh copy of `patching`. `a_library` can be imported."""
    (tmp_path / "a_library.py").write_text("def double(x):\n    'Doubles.'\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def load():
        copy = importlib.util.module_from_spec(patching.__spec__)
        patching.__spec__.loader.exec_module(copy)
        return copy

    yield load
    sys.modules.pop("a_library", None)


def test_a_wrapped_function_keeps_its_signature_and_can_be_pickled(load):
    library = importlib.import_module("a_library")
    patching.wrap(library, "double", lambda original, x: original(x) + 1)
    assert (library.double(x=2), library.double.__doc__) == (5, "Doubles.")
    assert str(inspect.signature(library.double)) == "(x)"
    assert pickle.loads(pickle.dumps(library.double)) is library.double


def test_a_name_that_this_version_lacks_is_not_wrapped():
    patching.wrap(library := ModuleType("library"), "absent", print)
    assert not hasattr(library, "absent")


def test_patches_run_in_order_at_the_import_or_at_once_after_it(load):
    own, seen = load(), []
    own.when_imported("a_library", lambda module: seen.append(module.double(1)))
    own.when_imported("a_library", lambda module: seen.append(module.double(2)))
    assert not seen and "a_library" not in sys.modules
    importlib.import_module("a_library")
    own.when_imported("a_library", lambda module: seen.append(module.double(3)))
    assert seen == [2, 4, 6]


def test_two_copies_of_the_helper_can_wait_for_one_module(load):
    seen = []
    for copy in (load(), load()):
        copy.when_imported("a_library", seen.append)
    assert [importlib.import_module("a_library")] * 2 == seen
