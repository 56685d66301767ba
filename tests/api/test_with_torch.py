import argparse
import shutil
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import dasktrain
from dasktrain.spec.pickling import Pickled
from tests.documents import blocks, write_files

CHECKS = """
assert isinstance(model, Net) and not model.training
assert run["search"].best.predict(torch.tensor([[2.0, 0.0], [-2.0, 0.0]])) == [1, 0]
again = dasktrain.run(pipeline, cpus=2, quiet=True)
assert [record.attempts for record in again["search"].records] == [1, 1]
"""
LOADER = """
import sys, torch, dasktrain
model = dasktrain.open_run("moved")["search"].best.load_model()
print(type(model).__name__, model(torch.tensor([[2.0, 0.0], [-2.0, 0.0]])).argmax(1).tolist())
exec(sys.argv[1])  # the same class, defined in another process, has the same hash
print(isinstance(dasktrain.open_run("moved")["search"].best.load_model(), Net))
"""


def test_the_guides_notebook_runs_in_a_kernel_and_its_model_outlives_it(project):
    cells = [block for block in blocks("python.md", "python") if not block.startswith("# ")]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, [*cells, CHECKS])])
    client = NotebookClient(notebook, timeout=240, kernel_name="python3")
    client.execute(cwd=project.folder, env=project.env | {"IPYTHONDIR": str(project.base / "tmp")})

    _, running, loading, _ = (cell.outputs for cell in notebook.cells)
    assert "points: finished" in "".join(output.get("text", "") for output in running)
    assert "<th>model.width</th>" in running[-1].data["text/html"]
    assert loading[-1].data["text/plain"] == "tensor([1, 0])"

    (project.folder / "runs" / "points").rename(project.base / "moved")
    shutil.rmtree(project.folder)
    loaded = project.spawn([sys.executable, "-c", LOADER, cells[0]]).ends()
    assert loaded == "Net [1, 0]\nTrue\n"


def test_models_of_two_moved_runs_with_one_module_name_load_side_by_side(project, undisturbed):
    for name in ("one", "two"):
        shutil.copytree(undisturbed, project.base / name)
    # The second run's stored code is another than its project's, and than the first's.
    for module in (project.base / "two" / "code").glob("*/net.py"):
        module.write_text(f"{module.read_text()}\nNet.mark = 2\n")
    code = """if True:
        import torch, dasktrain
        records = [dasktrain.open_run(name)["train"].best for name in ("one", "two", "one")]
        models = [record.load_model() for record in records]
        print([getattr(model, "mark", 1) for model in models])
        saved = torch.load(records[0].weights_path)
        torch.testing.assert_close(models[0].state_dict(), saved, rtol=0, atol=0)
    """
    assert project.spawn([sys.executable, "-c", code]).ends() == "[1, 2, 1]\n"


def test_the_guides_function_trial_is_searched_and_evaluated(project):
    write_files("functions.md", project)
    run = dasktrain.run(project.folder / "fit.yaml", cpus=1, gpu_ids=[], quiet=True)
    assert run["search"].best.hps == {"params.lr": 0.5}
    assert "pruned" in {record.status for record in run["search"].records}
    assert run["test"].best.performance["loss"] < 1e-3


def test_a_view_of_a_tensor_is_named_by_its_values(tmp_path):
    import torch

    rows = torch.arange(6.0).reshape(1, 6)
    tensors = (rows[:, 2], torch.tensor([2.0]), rows[:, 3])
    view, same, other = (Pickled(tensor, tmp_path).reference for tensor in tensors)
    assert view == same != other


def test_a_saved_file_that_is_no_plain_state_dict_is_pointed_to(tmp_path):
    import torch

    file = tmp_path / "model_0.pt"
    torch.save({"arguments": argparse.Namespace(lr=0.1)}, file)
    fields = {"step_name": "fit", "worker_id": 0, "status": "finished", "hps": {}}
    record = dasktrain.Record(
        **fields, desc={"function": "a:b"}, performance={}, folder=tmp_path, weights_path=file
    )
    with pytest.raises(dasktrain.InputError, match="not a plain state dict; open the record's"):
        record.load_model()
