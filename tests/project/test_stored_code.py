"""Using a run's code, as `load_model` does, in a process that has code of its own."""

import sys

PRELUDE = """
import pathlib, pickle, sys
from dasktrain.project.code import ProjectCode, resolve
from dasktrain.spec.load.objects import Freezer

sys.dont_write_bytecode = False
here = pathlib.Path.cwd()

def stored(snapshot, reference="net:Net"):
    with ProjectCode(here.parent / snapshot, here).borrowed():
        return resolve(reference)
"""
NET = "from parts import size\nclass Net:\n    width = size.WIDTH\n"


def write_code(project, folder, width):
    project.write(f"{folder}/net.py", NET)
    project.write(f"{folder}/parts/size.py", f"WIDTH = {width}")


def says(project, code):
    argv = [sys.executable, "-c", PRELUDE + "\n".join(map(str.strip, code.splitlines()))]
    return project.spawn(argv, cwd=project.folder).ends().split()


def test_two_runs_whose_modules_have_the_same_names_and_no_project(project):
    write_code(project, "../one", 1)
    write_code(project, "../two", 2)
    code = """
        first = stored("one")()
        print(first.width, stored("two").width, stored("one").width)
        print(pickle.loads(pickle.dumps(first)).width)
    """
    assert says(project, code) == ["1", "2", "1", "1"]


def test_the_callers_own_modules_are_left_as_they_are(project):
    write_code(project, "../one", 1)
    write_code(project, "../same", 30)
    write_code(project, ".", 30)
    code = """
        print(stored("one").width)
        import net
        print(net.Net.width, stored("one").width, sys.modules["net"] is net)
        print(stored("same") is net.Net)
    """
    assert says(project, code) == ["1", "30", "1", "True", "True"]


def test_a_module_that_was_edited_after_its_import_is_not_taken_for_the_stored_one(project):
    write_code(project, ".", 1)
    write_code(project, "../edited", 20)
    code = """
        import net
        pathlib.Path("parts/size.py").write_text("WIDTH = 20")
        print(stored("edited").width, net.Net.width)
    """
    assert says(project, code) == ["20", "1"]


def test_a_class_of_the_script_is_reused_while_it_is_the_same_and_never_overwritten(project):
    code = """
        WIDTH = 1
        class Net: width = lambda self: WIDTH
        freezer = Freezer(here)
        name = freezer.freeze(Net, "test").data
        (here.parent / "one/.objects").mkdir(parents=True)
        (here.parent / "one/.objects" / name).write_bytes(freezer.pickles[name])
        print(stored("one", name) is Net)
        WIDTH = 2
        print(stored("one", name)().width(), Net().width())
    """
    assert says(project, code) == ["True", "1", "2"]
