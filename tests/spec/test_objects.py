"""Functions and classes in a pipeline: their names, and what their pickles do."""

import functools
import json
import sys
from pathlib import Path

import numpy
import pytest

import dasktrain
from dasktrain.project.code import OBJECTS, ProjectCode, resolve
from dasktrain.spec.load.objects import Freezer

SCRIPT = """
    import abc, collections, dataclasses, enum, functools, json, logging, pathlib, pickle, re, sys
    from random import random, seed
    import numpy, pydantic, typing
    from dasktrain.spec.load.objects import Freezer

    sys.path.append("elsewhere")
    import outer

    SCALE, WORDS, TABLE, UNUSED = 2, {"a", "b", "c"}, numpy.arange(3), 0
    Pair = collections.namedtuple("Pair", "left right")
    log, pattern = logging.getLogger("x"), re.compile("a+")

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Config(abc.ABC, typing.Generic[typing.TypeVar("T")]):
        rate: int = 10
        more: list = dataclasses.field(default_factory=list)

        @functools.cached_property
        def double(self):
            return 2 * self.rate

    class Options(pydantic.BaseModel):
        depth: int = 4

    @functools.lru_cache
    def fib(n):
        return n if n < 2 else fib(n - 1) + fib(n - 2)

    def closing(offset):
        return lambda: offset + SCALE

    def drawn():
        import random as module
        module.seed(3)
        return random()

    def everything():  # a comment
        log.debug(pattern.pattern)
        return [Pair(1, 2).left, Colour.RED.value, Config().double, fib(6), len(WORDS),
                int(TABLE.sum()), outer.value(), "z" in {"x", "y"}, Options().depth]

    def power(base=1):
        return base**2

    objects = {
        "closure": closing(5), "everything": everything, "drawn": drawn,
        "partial": functools.partial(power, 4),
    }
    freezer = Freezer(pathlib.Path("project").resolve())
    names = freezer.freeze(objects, "test").data
    pathlib.Path("stored/.objects").mkdir(parents=True, exist_ok=True)
    for name, content in freezer.pickles.items():
        pathlib.Path("stored/.objects", name).write_bytes(content)
    assert {key: make() for key, make in objects.items()}
    assert Freezer(pathlib.Path("project").resolve()).freeze(objects, "test").data == names
    print(json.dumps(names))
"""
RUNNER = """
import json, pathlib, sys
from dasktrain.project.code import ProjectCode, resolve
ProjectCode(pathlib.Path("stored").resolve(), pathlib.Path("project").resolve()).activate()
print(json.dumps({key: resolve(name)() for key, name in json.loads(sys.argv[1]).items()}))
"""


def names_in(project, script, inner=7, hash_seed=0):
    project.write("../elsewhere/outer.py", "import inner\ndef value(): return inner.VALUE")
    project.write("../elsewhere/inner.py", f"VALUE = {inner}")
    argv = [sys.executable, "-B", project.write("script.py", script)]
    return json.loads(project.spawn(argv, env={"PYTHONHASHSEED": str(hash_seed)}).ends())


def test_pickled_objects_work_in_a_process_that_has_none_of_their_modules(project):
    names = names_in(project, SCRIPT)
    found = json.loads(project.spawn([sys.executable, "-c", RUNNER, json.dumps(names)]).ends())
    assert found == {
        "closure": 7,
        "everything": [1, 1, 20, 8, 3, 3, 7, False, 4],
        "drawn": pytest.approx(0.2379646),
        "partial": 16,
    }


def test_a_name_changes_with_what_the_object_uses_and_with_nothing_else(project):
    before = names_in(project, SCRIPT)

    def changed(*replacements, **options):
        script = SCRIPT
        for old, new in replacements:
            assert old in script
            script = script.replace(old, new)
        return {k for k, name in names_in(project, script, **options).items() if name != before[k]}

    assert not changed(("# a comment", "\n\n"), ("arange(3), 0", "arange(3), 1"), hash_seed=5)
    assert changed(("closing(5)", "closing(6)"), ("base**2", "base**3")) == {"closure", "partial"}
    assert changed(("= 2, {", "= 3, {"), ("int = 10", "int = 11")) == {"closure", "everything"}
    assert changed(("arange(3)", "arange(4)"), ("power, 4", "power, 5")) == {
        "everything",
        "partial",
    }
    assert changed(("n < 2", "n < 3")) == {"everything"}
    assert changed(("int = 4", "int = 5")) == {"everything"}
    assert changed(inner=8) == {"everything"}


def test_a_traceback_shows_the_lines_of_pickled_code_whose_script_is_gone(project):
    script = SCRIPT.replace("assert {key", "assert True or {key").replace("**2", " / 0  # oops")
    names = names_in(project, script)
    (project.folder / "script.py").unlink()
    runner = f"import sys, traceback\nsys.excepthook = traceback.print_exception{RUNNER}"
    said = project.spawn([sys.executable, "-c", runner, json.dumps(names)]).ends(1)
    line = script.splitlines().index("        return base / 0  # oops") + 1
    assert 'File "<script.py ' in said
    assert f'>", line {line}, in power\n    return base / 0  # oops\n' in said


def frozen(data):
    return Freezer(Path("/nowhere")).freeze(data, "pipeline").data


def test_what_can_be_imported_goes_by_its_import_name_and_data_becomes_plain():
    data = {"function": json.loads, "a": (range(2), numpy.float32(0.5), Path("x/y"))}
    assert frozen(data) == {"function": "json:loads", "a": [[0, 1], 0.5, "x/y"]}


def test_many_functions_that_call_each_other_are_each_hashed_once():
    space = {"__name__": "__main__"}
    calls = ", ".join(f"f{n}" for n in range(30))
    exec("\n".join(f"def f{n}(): return {calls}" for n in range(30)), space)
    assert frozen({"function": space["f0"]})["function"].startswith("f0@")


def _holding(value):
    space = {"__name__": "__main__", "value": value}
    return eval("lambda trial: value", space)


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"function": _holding(x for x in "")}, "steps.fit.function: lambda cannot be pickled"),
        ({"params": {"rows": {1, 2}}}, "steps.fit.params.rows: a set is not plain data"),
        ({"params": {"x": float("nan")}}, "must be a finite number"),
        ({"params": {1: 2}}, "the key 1 must be text"),
        ({"params": {"act": abs}}, "params.act: arguments are plain data"),
        ({"model": {"type": dict, "act": abs}}, "model.act: arguments are plain data"),
        ({"space": {"params.act": {"choice": [abs]}}}, "arguments are plain data"),
    ],
)
def test_what_cannot_travel_is_refused_with_its_key(keys, says):
    with pytest.raises(dasktrain.InputError, match=says):
        frozen({"steps": [{"name": "fit", **keys}]})


def test_a_pipeline_checks_its_keys_at_once_and_may_search_over_lambdas():
    models = {"choice": [lambda: 1, lambda: 2, functools.partial(int, 3)]}
    search = {"name": "s", "type": "search", "space": {"model.type": models}}
    assert repr(dasktrain.Pipeline(steps=[search])) == "<Pipeline pipeline: s>"
    with pytest.raises(dasktrain.InputError, match='unknown key; did you mean "trials"'):
        dasktrain.Pipeline(steps=[search | {"trails": 2}])


def test_bytecode_of_another_python_is_refused(tmp_path):
    (tmp_path / OBJECTS).mkdir()
    (tmp_path / OBJECTS / "old@1").write_bytes(b"cpython-27\n")
    refused = pytest.raises(dasktrain.InputError, match="bytecode of cpython-27")
    with ProjectCode(tmp_path, tmp_path).borrowed(), refused:
        resolve("old@1")
