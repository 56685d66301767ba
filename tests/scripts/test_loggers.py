"""Scripts that print no score are searched and pruned by what they log."""

import pytest

from tests.machines import start_on_a_far_node

LOOP = """
for epoch in range(1, 5):
    loss = x + 1 / epoch
    {}
"""
SCRIPTS = {
    "tensorboard": (
        "import sys, torch\nfrom torch.utils.tensorboard import SummaryWriter\n"
        "x, writer = float(sys.argv[1][4:]), SummaryWriter('board')"
        + LOOP.format("writer.add_scalar('val/loss', torch.tensor(loss), epoch); writer.add_scalar('val/acc', epoch, epoch)")
        + "writer.close()",
        {},
    ),
    "wandb": (
        "import wandb\nwandb.init(config={'x': 99})\nx = wandb.config.x"
        + LOOP.format("wandb.log({'val/loss': loss, 'val/acc': epoch, 'note': 'text'})"),
        {"args": "wandb"},
    ),
    "yaml": (
        "import yaml\nx = yaml.safe_load(open('conf.yaml'))['x']"
        + LOOP.format("print(f'val/loss: {loss} val/acc: {epoch}')"),
        {"config": "conf.yaml"},
    ),
}  # fmt: skip


def search(name, command, objective="val/loss"):
    step = {"name": name, "type": "search", "from": None, "command": command, "sampler": "grid"}
    space = {"params.x": {"choice": [1, 9]}}
    return step | {"space": space, "objectives": {objective: "min"}, "pruner": "auto"}


@pytest.mark.parametrize("is_far", [False, True], ids=["here", "on a far node"])
def test_a_logger_or_a_config_file_is_all_that_a_script_needs(project, is_far):
    project.write("conf.yaml", "x: 99")
    for name, (text, _) in SCRIPTS.items():
        project.write(f"with_{name}.py", text)
    steps = (search(n, {"run": f"python with_{n}.py", **keys}) for n, (_, keys) in SCRIPTS.items())
    project.pipeline(*steps, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    (start_on_a_far_node(project)[0] if is_far else project.start_run(cpus=1)).ends()
    run = project.open()
    for name in SCRIPTS:
        best, other = run[name].records
        assert (other.status, other.performance["val/loss"]) == ("pruned", 10)
        assert best.history == [pytest.approx({"epoch": n, "val/loss": 1 + 1 / n, "val/acc": n}) for n in (1, 2, 3, 4)]  # fmt: skip
    assert "scores come from W&B" in (run["wandb"].best.folder / "log.txt").read_text()
    assert any("tfevents" in file.name for file in run["tensorboard"].best.files)
    assert any(file.suffix == ".wandb" for file in run["wandb"].best.files)


def test_mlflow_a_disabled_wandb_and_an_objective_that_no_source_gives(project):
    project.write("t.py", """
        import sys

        if sys.argv[1] == "mlflow":
            import mlflow
            mlflow.log_metric("loss", 2, step=1)
            mlflow.log_metrics({"loss": 1, "acc": 5}, step=2)
        else:
            import wandb
            run = wandb.init(mode="disabled")
            wandb.log({"loss": 2})
            run.log({"loss": 1, "acc": 5})
        print("speed: 3")
    """)  # fmt: skip
    units = [{"name": name, "command": f"python t.py {name}"} for name in ("mlflow", "wandb")]
    lacking = {"name": "lacking", "type": "train", "from": None, "command": "python t.py wandb"}
    project.pipeline(
        {"name": "fit", "type": "train", "units": units, "objectives": {"loss": "min"}},
        lacking | {"objectives": {"val_loss": "min"}},
        env={"MLFLOW_TRACKING_URI": "file:mlruns", "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"},
    )  # fmt: skip
    said = project.run(status=1)
    for record in project.open()["fit"].records:
        assert record.history == [{"epoch": 1, "loss": 2}, {"epoch": 2, "loss": 1, "acc": 5}]
    assert "loss, acc (from W&B); speed (from the output)" in said


LIGHTNING = """
    import sys

    import lightning as L
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    x, kind = float(sys.argv[2][4:]), sys.argv[1]

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", x + [3, 1, 2, 4][self.current_epoch], prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    rows = torch.utils.data.DataLoader(torch.ones(8, 1), batch_size=4)
    saving = [ModelCheckpoint("best", monitor="val_loss"), ModelCheckpoint("last")]
    keys = {} if kind == "plain" else {"logger": False, "callbacks": saving}
    L.Trainer(max_epochs=4, **keys).fit(Net(), rows, rows, ckpt_path=(sys.argv[3:] or [None])[0])
"""


def test_a_plain_lightning_script_reports_each_validation(project):
    project.write("t.py", LIGHTNING)
    project.pipeline(search("s", "python t.py plain", "val_loss"))
    project.run(cpus=1)
    best, other = project.open()["s"].records
    assert best.history == [{"epoch": n, "val_loss": v} for n, v in enumerate([4, 2, 3, 5], 1)]
    assert (other.status, other.current_epoch) == ("pruned", 1)


def test_a_paused_lightning_script_without_a_logger_keeps_its_best_checkpoint(project):
    import torch

    project.write("t.py", LIGHTNING)
    saves = {"checkpoint": "last/*.ckpt", "resume": "{checkpoint}", "model": "best/*.ckpt"}
    project.pipeline(
        search("s", {"run": "python t.py saving", **saves}, "val_loss") | {"reproducible": 1}
    )
    assert "without pausing" not in project.run(cpus=1)
    best = project.open()["s"].best
    assert (best.attempts, best.performance) == (3, {"val_loss": 2})
    assert [row["val_loss"] for row in best.history] == [4, 2, 3, 5]
    assert torch.load(best.weights_path, weights_only=False)["epoch"] == 1
