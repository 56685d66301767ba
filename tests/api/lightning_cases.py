"""Ways to use Lightning, each run undisturbed and disturbed. `test_lightning` starts this."""

import random
import signal
import sys
from pathlib import Path

import lightning as L
import numpy
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from dasktrain.errors import TrialError
from dasktrain.lightning import TrialCallback
from tests.api.attempts import Annealed, Building, FileTrial, Iterating, run_to_the_end


class Rows(Dataset):
    def __init__(self, count=10):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([index + random.random() + numpy.random.rand() + torch.rand(()).item()])


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in random.sample(range(10), 10))


class Resumable:
    """It goes on by itself, and reading a batch again would show in the notes."""

    def __init__(self, trial):
        self.trial, self.at = trial, 0

    def __iter__(self):
        while self.at < 99:
            self.at += 1
            self.trial.note("read", self.at)
            yield torch.tensor([[self.at / 2], [1.0]])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def shuffled(count=10, **more):
    return DataLoader(Rows(count), batch_size=2, shuffle=True, **more)


class Net(L.LightningModule):
    def __init__(self, trial, signals, number):
        super().__init__()
        self.trial, self.signals, self.number, self.lr = trial, signals, number, 0.05
        layers = torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        self.layers = torch.nn.Sequential(*layers)
        self.error = torchmetrics.MeanAbsoluteError()
        squares = {name: torchmetrics.MeanSquaredError(name == "mse") for name in ("mse", "rmse")}
        self.squares = torchmetrics.MetricCollection(squares)
        self.register_buffer("epochs_begun", torch.tensor(0))

    def __getstate__(self):
        return super().__getstate__() | {"trial": None}

    def reach(self, place):
        if place in self.signals:
            self.trial.signal_once(place, self.number)

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.offset = torch.rand(())
        self.outputs, self.rows, self.counts = [], 0, torch.zeros(2)

    def on_train_epoch_end(self):
        self.log("collected", torch.stack(self.outputs).sum() / self.rows)
        self.log("counts", self.counts.sum())

    def training_step(self, batch, index):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        self.reach(f"{self.current_epoch}.{index}")
        self.trial.note("trained", self.current_epoch, index, rows.flatten().tolist())
        guess = self.layers(rows) + self.offset
        loss = torch.nn.functional.mse_loss(guess, rows / 2)
        self.outputs.append(loss)
        self.rows += len(rows)
        self.counts += 1
        self.squares.update(guess.detach(), rows)
        self.log_dict(self.squares, on_step=False, on_epoch=True)
        self.error(guess, rows / 2)
        self.log("loss", loss, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.reach(f"validating {self.current_epoch}")
        self.log("val_loss", torch.nn.functional.mse_loss(self.layers(batch), batch / 2))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        kinds = torch.optim.lr_scheduler
        plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
        return [optimizer], [
            {"scheduler": plateau, "monitor": "val_loss", "strict": False},
            {"scheduler": kinds.StepLR(optimizer, 1, 0.99), "interval": "step"},
            kinds.StepLR(optimizer, 1, 0.9),
        ]


class Manual(Net):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, dataloader_iter):
        batch, index, _ = next(dataloader_iter)
        self.manual_backward(super().training_step(batch, index))
        if index % 2 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def log(self, *arguments, **keywords):
        super().log(*arguments, **keywords | {"batch_size": 2})


class Annealing(Net):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layers.append(Annealed())


class Lazy(Net):
    """Its layer builds in the sanity check. It hooks each epoch itself, and opens a file."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layers.append(Building())
        self.file = None

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.handle = self.layers[0].register_forward_hook(lambda _, __, output: output / 2)

    def on_train_batch_start(self, batch, index):
        self.file = self.file or (self.trial.folder / "file").open("w")
        if index == 3:
            self.handle.remove()


class Sized(Net):
    batch_size = 5

    def train_dataloader(self):
        return DataLoader(Rows(40), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(4), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def training_step(self, batch, index):
        if any(isinstance(each, TrialCallback) for each in self.trainer.callbacks):
            return super().training_step(batch, index)
        self.outputs, self.rows = [torch.ones(())], 1
        return self.layers(batch).square().mean()  # for a finder


class Patient(L.Callback):
    """Early stopping as people write it themselves, with no `state_dict`."""

    def __init__(self):
        self.left, self.scores = 2, []

    def on_train_epoch_end(self, trainer, module):
        self.left -= 1
        self.scores.append(trainer.callback_metrics["val_loss"])
        module.log("mean", torch.stack(self.scores).mean())
        trainer.should_stop |= not self.left


class Earlier(TrialCallback):
    """It writes checkpoints as the releases before `checkpoint_seconds` did."""

    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        self.loop = trainer.fit_loop.state_dict()

    def _after_step(self, trainer, validates_next):
        pass

    def _state(self, within_epoch):
        file = super()._state(within_epoch=False)["file"]
        return {"file": file, "loop": self.loop, "metrics": self._metrics}


def fit(trial, signals=(), number=signal.SIGTERM, *, kind=TrialCallback, seconds=3600, module=Net,
        loader=lambda trial: shuffled(), others=list, tunes=None, start=None, **settings):  # fmt: skip
    trainer = L.Trainer(
        **{"max_epochs": 3} | settings,
        callbacks=[*([kind(trial, seconds)] if kind else []), *others()],
        default_root_dir=trial.folder,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    net, data = module(trial, signals, number), (loader(trial), DataLoader(Rows(4), batch_size=2))
    data = () if module is Sized else data
    if tunes:
        tunes(trial, Tuner(trainer), net, *data)
    trainer.fit(net, *data, ckpt_path=start and start(trial))
    return {name: value.tolist() for name, value in net.state_dict().items()}


def tunes_once(trial, tuner, *arguments):
    if trial.restore() is None:
        tuner.lr_find(*arguments, num_training=3, update_attr=False)


def tunes_the_size(trial, tuner, net):
    """After a restart it finds another size, as on another GPU."""
    assert tuner.scale_batch_size(net, max_trials=1 if trial.restore() else 2)


def finders():
    return [callbacks.BatchSizeFinder(max_trials=2), callbacks.LearningRateFinder(1e-4, 0.1, 20)]


def pretrained(trial):
    state = {
        "state_dict": Net(trial, (), 0).state_dict(),
        "pytorch-lightning_version": L.__version__,
    }
    torch.save(state | {"optimizer_states": [], "lr_schedulers": []}, trial.folder / "start.ckpt")
    return trial.folder / "start.ckpt"


def patience():
    return [callbacks.EarlyStopping("val_loss", min_delta=100, patience=2)]


class Freezes(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.layers[0].requires_grad_(False)


def accumulating():
    return [callbacks.GradientAccumulationScheduler({1: 2}), callbacks.WeightAveraging(), Freezes()]


# An epoch has five batches. A signal comes during "epoch.batch".
CASES = {
    "shuffling and dropout": (["0.0", "0.4", "1.1", "1.3", "validating 1", "2.4"], {}),
    "accumulation": (["0.0", "1.4"], {"accumulate_grad_batches": 2}),
    "max_steps": (["1.1", "2.1"], {"max_epochs": -1, "max_steps": 12}),
    "validation within an epoch": (["validating 0", "1.2"], {"val_check_interval": 2}),
    "rare validation": (["2.2"], {"check_val_every_n_epoch": 2}),
    "early stopping": (["1.1", "1.3"], {"val_check_interval": 2, "others": patience, "min_epochs": 2}),
    "callbacks with state": (["1.0", "validating 1", "2.2"], {"others": accumulating}),
    "workers": (["0.1", "1.2"], {"loader": lambda _: shuffled(num_workers=1)}),
    "a generator of its own": (["validating 1", "2.2"], {"loader": lambda _: shuffled(generator=torch.Generator().manual_seed(3))}),
    "two loaders": (["1.1", "1.2"], {"loader": lambda _: [shuffled(), shuffled(4)]}),
    "a stream": (["0.1", "1.3", "1.4"], {"loader": lambda _: DataLoader(Stream(), batch_size=2)}),
    "a loader with a state": (["0.1", "1.4", "validating 1", "2.2"], {"loader": Resumable, "limit_train_batches": 5}),
    "manual optimization": (["0.1", "1.2"], {"module": Manual}),
    "after the tuner": (["1.2"], {"tunes": tunes_once}),
    "a tuner in each attempt": (["0.2", "validating 1"], {"tunes": tunes_the_size, "module": Sized}),
    "finders": (["0.2", "1.4"], {"others": finders, "module": Sized}),
    "a layer with state": (["0.2", "validating 1"], {"module": Annealing}),
    "layers that build objects": (["0.2", "1.3", "validating 1"], {"module": Lazy}),
    "a ckpt_path": (["1.2"], {"start": pretrained}),
    "a callback of one's own": (["1.0"], {"others": lambda: [Patient()]}),
}  # fmt: skip


def trained(run):
    return [note for note in run.notes if note.startswith("trained")]


def assert_the_same(calm, disturbed):
    assert disturbed.result == calm.result
    assert disturbed.history == calm.history


def stops(folder, name):
    signals, settings = CASES[name]
    calm = run_to_the_end(fit, folder / "calm", **settings)
    stopped = run_to_the_end(fit, folder / "stopped", signals=signals, **settings)
    assert trained(stopped) == trained(calm)
    if name == "a loader with a state":
        assert len(stopped.notes) <= len(calm.notes) + 2 * len(signals), "it was read again"
    assert_the_same(calm, stopped)
    assert stopped.attempts == len(signals) + 1


def kills(folder, name):
    plain = run_to_the_end(fit, folder / "plain", kind=None)
    calm = run_to_the_end(fit, folder / "calm", seconds=0)
    assert (calm.result, calm.notes) == (plain.result, plain.notes), "the callback changes nothing"
    kill = {"signals": ["0.3", "1.0", "2.2"], "number": signal.SIGKILL}
    often = run_to_the_end(fit, folder / "often", seconds=0, **kill)
    assert (often.notes, often.attempts) == (calm.notes, 4)
    assert_the_same(calm, often)
    seldom = run_to_the_end(fit, folder / "seldom", **kill)
    assert seldom.notes == calm.notes[:3] + calm.notes[:12] + calm.notes[10:]
    assert_the_same(calm, seldom)


def earlier_checkpoints(folder, name):
    def upgraded(trial, **settings):
        kind = TrialCallback if trial.restore() else Earlier
        return fit(trial, ["1.2"], signal.SIGKILL, kind=kind, **settings)

    for limit in ({"max_epochs": 3}, {"max_epochs": -1, "max_steps": 15}):
        run = run_to_the_end(upgraded, folder / str(len(limit)), **limit)
        batches = [f"{epoch} {index}" for epoch in range(3) for index in range(5)]
        assert [note[8:11] for note in run.notes] == batches[:7] + batches[5:]
        assert [row["epoch"] for row in run.history] == [1, 2, 3]


class Swaps(L.Callback):
    """It validates other weights than it trains, as moving averages do."""

    def on_validation_start(self, trainer, module):
        module.layers[2].bias.data += 1

    def on_validation_end(self, trainer, module):
        module.layers[2].bias.data -= 1


class Measured(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.layers[2].bias.sum())


SCORED = {
    "an epoch after the last validation": {"check_val_every_n_epoch": 2},
    "steps after the last validation": {"max_steps": 12},
    "averaged weights": {"others": lambda: [callbacks.WeightAveraging()]},
    "swapped weights": {"others": lambda: [Swaps()]},
}


def scores_its_model(folder, name):
    def saved_bias(trial):
        fit(trial, module=Measured, **SCORED[name])
        return trial.model["layers.2.bias"].item()

    run = run_to_the_end(saved_bias, folder / "calm")
    assert (run.history[-1]["val_loss"], len(run.history)) == (pytest.approx(run.result), 3)


def tells_of_a_flaw(folder, name):
    class Unsavable(Net):
        def setup(self, stage):
            self.layers.append(Iterating())

    fit(trial := FileTrial(folder), module=Unsavable)
    assert "module.layers.3.noise" in trial.flaw


def leaves_out_the_validation_data(folder, name):
    class Loading(Net):
        def val_dataloader(self):
            self.val_set = TensorDataset(torch.zeros(2_000_000, 1))
            return DataLoader(self.val_set, batch_size=2, collate_fn=lambda rows: rows[0][0])

    trial = FileTrial(folder)
    settings = {"max_epochs": 2, "limit_val_batches": 1, "enable_checkpointing": False}
    trainer = L.Trainer(callbacks=[TrialCallback(trial)], logger=False, **settings)
    trainer.fit(Loading(trial, (), 0), shuffled())
    assert (size := (folder / "checkpoint").stat().st_size) < 1_000_000, size


def refuses_shards(folder, name):
    class Sharded(Net):
        def configure_model(self):
            pass

    strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=False)
    with pytest.raises(TrialError, match="ModelParallelStrategy"):
        fit(FileTrial(folder), module=Sharded, strategy=strategy, accelerator="cpu", devices=1)


CHECKS = dict.fromkeys(CASES, stops) | dict.fromkeys(SCORED, scores_its_model)
CHECKS |= {"kills": kills, "earlier checkpoints": earlier_checkpoints, "shards": refuses_shards}
CHECKS |= {"a flaw": tells_of_a_flaw, "validation data": leaves_out_the_validation_data}

if __name__ == "__main__":
    import gc

    import torch._dynamo  # an optimizer imports it, which each attempt would pay for

    gc.freeze()
    for name in sys.argv[2:] or CHECKS:
        print("checking", name, flush=True)
        (folder := Path(sys.argv[1], name)).mkdir(parents=True)
        CHECKS[name](folder, name)
