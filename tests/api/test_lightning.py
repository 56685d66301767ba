import os
import signal
import sys

import pytest

from dasktrain.errors import TrialError
from tests.documents import write_files
from tests.harness import ROOT

pytest.importorskip("lightning")

# As in the second task of a job with several.
SLURM = {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "worker"}

STATEFUL = """
    import os, signal, time
    import lightning as L
    import torch
    from torch.utils.data import DataLoader, TensorDataset
    import gates, lit
    from dasktrain.lightning import TrialCallback

    class Stateful(lit.Line):
        def __init__(self, trial):
            super().__init__(0.6)
            self.trial, self.disturbed = trial, trial.params["disturbed"]

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.5, patience=0, threshold=0.9
            )
            steps = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}, steps]

        def on_train_epoch_end(self):
            self.log("lr", self.optimizers().param_groups[0]["lr"])

        def on_train_batch_start(self, batch, index):
            assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL, "it would requeue the job"
            if self.disturbed and index == 2:
                print("training epoch", self.current_epoch)
                mark = gates.FOLDER / f"reached_{self.current_epoch}"
                if self.current_epoch in (1, 2, 4) and not mark.exists():
                    mark.write_text(str(os.getpid()))
                    while not self.trial.stopping:
                        time.sleep(0.02)

    def train(trial):
        # Lightning resumes in another way under each of its two limits.
        limit = {"max_steps": 80} if (gates.FOLDER / "reached_2").exists() else {"max_epochs": 20}
        inputs = torch.linspace(-1, 1, 64).unsqueeze(1)
        rows = DataLoader(TensorDataset(inputs, 3 * inputs + 1), batch_size=16)
        patience = L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=100, patience=5)
        trainer = L.Trainer(
            **limit,
            callbacks=[TrialCallback(trial), patience],
            default_root_dir=trial.folder,
            enable_progress_bar=False,
        )
        trainer.fit(Stateful(trial), rows, rows)
"""


def test_a_module_is_searched_and_pruned_and_survives_kills_within_a_slurm_job(project, gates):
    import torch

    from dasktrain.spec.load.yaml_file import read_file

    write_files("frameworks.md", project)
    project.write("stateful.py", STATEFUL)
    killed = {
        "name": "killed",
        "type": "search",
        "function": "stateful:train",
        "seed": 1,
        "space": {"params.disturbed": {"choice": [False, True]}},
        "sampler": "grid",
        "objectives": {"val_loss": "min"},
        "keep": "all",
        "retries": 2,
    }
    project.pipeline(*read_file(project.folder / "lit.yaml").data["steps"], killed)

    def reached(epoch):
        mark = gates.folder / f"reached_{epoch}"
        return int(master.until(lambda: mark.exists() and mark.read_text(), f"epoch {epoch}"))

    master = project.start_run(cpus=1, env=SLURM)
    os.kill(reached(1), signal.SIGKILL)
    os.kill(reached(2), signal.SIGTERM)
    reached(4)
    log = project.out / "workers" / "killed" / "1" / "log.txt"
    master.until(lambda: "training epoch 4" in log.read_text(), "the log has caught up")
    master.kill()
    project.run(cpus=1, env=SLURM)

    run = project.open()
    assert [r.status for r in run["search"].records] == ["finished", "pruned", "pruned"]
    assert run["search"].best.hps == {"params.lr": 0.3}
    assert "its process now exits" not in (run["search"].best.folder / "log.txt").read_text()
    assert [row["epoch"] for row in run["search"].best.history] == [1, 2, 3, 4, 5]

    calm, disturbed = run["killed"].records
    assert (disturbed.status, disturbed.attempts) == ("finished", 4)
    assert [row["epoch"] for row in calm.history] == [1, 2, 3, 4, 5, 6]
    assert calm.history[-1]["lr"] < 0.6 * 0.9**6 * 0.51, "the plateau scheduler has acted"
    assert disturbed.history == calm.history
    torch.testing.assert_close(disturbed.load_model(), calm.load_model(), rtol=0, atol=0)
    assert [log.read_text().count(f"training epoch {n}") for n in (0, 3, 4)] == [1, 1, 2]


RANKS = """
    import time
    import lightning as L, torch
    import gates
    from dasktrain.lightning import TrialCallback

    class Net(L.LightningModule):
        def __init__(self, trial, name):
            super().__init__()
            self.trial, self.name = trial, name
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
            )

        def on_train_epoch_start(self):
            gates.hold(f"{self.name}{self.global_rank}-{self.current_epoch}")

        def validation_step(self, batch):
            self.log("val_loss", torch.nn.functional.mse_loss(self.layers(batch), batch))

        def training_step(self, batch, index):
            place = f"{self.name}{self.global_rank}-{self.current_epoch}-{index}"
            if (gates.FOLDER / f"hold-{place}").exists():
                gates.note("waits")
                while not self.trial.stopping:
                    time.sleep(0.02)
            gates.note(place, batch.flatten().tolist())
            loss = torch.nn.functional.mse_loss(self.layers(batch), batch)
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    def fit(trial, name, callbacks):
        torch.manual_seed(trial.rank)
        net = Net(trial, name)
        rows = torch.utils.data.DataLoader(torch.arange(24.0).unsqueeze(1), 2, shuffle=True)
        trainer = L.Trainer(
            max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks,
            devices=trial.processes, num_nodes=trial.nodes,
            default_root_dir=trial.folder, enable_progress_bar=False,
        )
        trainer.fit(net, rows, torch.utils.data.DataLoader(rows.dataset, 6))
        weights = [each.tolist() for each in net.parameters()]
        gates.note(f"{name}{trial.rank}-end", trainer.callback_metrics["loss"].item(), weights)

    def train(trial):
        if trial.restore() is None:
            fit(trial, "calm", [])
        fit(trial, "stop", [TrialCallback(trial, checkpoint_seconds=3600)])
"""


def test_two_ranks_survive_the_kill_of_one_and_a_stop_exactly(project, gates):
    project.write("ranks.py", RANKS)
    step = {"name": "fit", "type": "train", "function": "ranks:train", "processes": 2}
    project.pipeline(step, grace=120)
    gates.hold("stop1-1", "stop0-2-2")
    master = project.start_run()
    rank = gates.reached(master, "stop1-1")
    gates.saved(master, "fit", 0, 1)
    os.kill(rank, signal.SIGKILL)
    gates.release("stop1-1")
    master.until(lambda: "waits" in gates.notes, "the last epoch")
    master.signal(signal.SIGTERM)
    assert "had not saved" not in master.ends(143)
    # Batch 3 completes the optimizer step that batch 2 began.
    assert sorted(note.split()[0] for note in gates.notes[-2:]) == ["stop0-2-3", "stop1-2-3"]
    gates.release("stop0-2-2")
    project.run()

    for rank in range(2):
        calm, disturbed = (
            [note[4:] for note in gates.notes if note.startswith(f"{name}{rank}")]
            for name in ("calm", "stop")
        )
        assert (disturbed, len(calm)) == (calm, 19)
    best = project.open()["fit"].best
    assert (best.attempts, [row["epoch"] for row in best.history]) == (3, [1, 2, 3])
    assert calm[-1].endswith(str([each.tolist() for each in best.load_model().values()]))


@pytest.mark.parametrize("third", range(3))
def test_each_way_to_use_lightning_resumes_exactly(project, third):
    """All cases in one process would outlast the harness's patience on a busy machine."""
    from tests.api.lightning_cases import CHECKS

    argv = [sys.executable, "-m", "tests.api.lightning_cases", project.base / "cases"]
    project.spawn([*argv, *list(CHECKS)[third::3]], cwd=ROOT).ends()


@pytest.mark.parametrize("seconds", [-1, None, "30", float("nan")])
def test_checkpoint_seconds_is_a_number_from_zero_up(seconds):
    from dasktrain.lightning import TrialCallback

    with pytest.raises(TrialError, match="checkpoint_seconds is a number"):
        TrialCallback(None, seconds)


def test_a_version_that_lacks_a_private_name_is_refused():
    import lightning

    from dasktrain.lightning.private_names import check_trainer

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    check_trainer(trainer)
    del trainer.fit_loop._combined_loader
    with pytest.raises(TrialError, match=r"does not work with lightning .*_combined_loader"):
        check_trainer(trainer)
