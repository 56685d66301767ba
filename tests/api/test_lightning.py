import os
import signal

import pytest

from tests.documents import write_files

pytest.importorskip("lightning")

# As in the second task of a job with several.
SLURM = {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "worker"}

STATEFUL = """
    import os, pathlib, signal
    import lightning as L
    import torch
    from torch.utils.data import DataLoader, TensorDataset
    import lit
    from dasktrain.lightning import TrialCallback

    class Stateful(lit.Line):
        def __init__(self, disturbed):
            super().__init__(0.6)
            self.disturbed = disturbed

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
                mark = pathlib.Path(f"reached_{self.current_epoch}")
                if self.current_epoch in (1, 2, 4) and not mark.exists():
                    mark.write_text(str(os.getpid()))
                    signal.pause()

    def train(trial):
        # Lightning resumes in another way under each of its two limits.
        limit = {"max_steps": 80} if os.path.exists("reached_2") else {"max_epochs": 20}
        inputs = torch.linspace(-1, 1, 64).unsqueeze(1)
        rows = DataLoader(TensorDataset(inputs, 3 * inputs + 1), batch_size=16)
        patience = L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=100, patience=5)
        trainer = L.Trainer(
            **limit,
            callbacks=[TrialCallback(trial), patience],
            default_root_dir=trial.folder,
            enable_progress_bar=False,
        )
        trainer.fit(Stateful(**trial.params), rows, rows)
"""


def test_a_module_is_searched_and_pruned_and_survives_kills_within_a_slurm_job(project):
    import torch

    from dasktrain.spec.yaml_file import read_file

    write_files("existing-code.md", project)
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
        mark = project.folder / f"reached_{epoch}"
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


def test_a_module_trains_in_two_processes_and_survives_the_kill_of_one(project, gates):
    write_files("existing-code.md", project)
    project.write("ranks.py", """
        import lightning as L, torch
        import gates, lit
        from dasktrain.lightning import TrialCallback

        class Held(lit.Line):
            def on_train_epoch_start(self):
                gates.hold(f"{self.global_rank}-{self.current_epoch}")
                gates.note(self.global_rank, self.current_epoch, self.trainer.num_training_batches)

        def train(trial):
            inputs = torch.linspace(-1, 1, 64).unsqueeze(1)
            rows = torch.utils.data.DataLoader(list(zip(inputs, 3 * inputs + 1)), batch_size=8)
            L.Trainer(
                max_epochs=4, callbacks=[TrialCallback(trial)], default_root_dir=trial.folder,
                devices=trial.processes, num_nodes=trial.nodes, enable_progress_bar=False,
            ).fit(Held(0.3), rows, rows)
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "function": "ranks:train", "processes": 2})
    gates.hold("1-2")
    master = project.start_run()
    rank = gates.reached(master, "1-2")
    gates.saved(master, "fit", 0, 2)
    os.kill(rank, signal.SIGKILL)
    gates.release("1-2")
    master.ends()
    best = project.open()["fit"].best
    assert [note for note in gates.notes if note[0] == "1"] == [f"1 {e} 4" for e in range(4)]
    assert (best.attempts, [row["epoch"] for row in best.history]) == (2, [1, 2, 3, 4])
    assert best.load_model()["layer.weight"].item() == pytest.approx(3, abs=0.3)
