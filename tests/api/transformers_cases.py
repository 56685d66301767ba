"""Ways to use the Trainer, each run undisturbed and stopped. `test_transformers` starts this."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    MixtralConfig,
    MixtralForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import dasktrain.transformers
from dasktrain.errors import TrialError
from dasktrain.transformers import TrialCallback
from tests.api.attempts import Annealed, Building, FileTrial, Iterating, run_to_the_end
from tests.fusion.zoo import Merging


class Signals(TrainerCallback):
    def __init__(self, trial, places, stops_early_at):
        self.trial, self.places, self.stops_early_at = trial, places, stops_early_at

    def reach(self, place):
        if place in self.places:
            self.trial.signal_once(place)

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.trial.note("step", state.global_step + 1)
        self.reach(state.global_step + 1)

    def on_evaluate(self, args, state, control, **_):
        self.trial.note("evaluation", state.global_step)
        self.reach(f"evaluating {state.global_step}")
        control.should_training_stop |= state.global_step == self.stops_early_at


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
SIZES |= {"vocab_size": 20, "num_hidden_layers": 1}


def bert():
    return BertForSequenceClassification(BertConfig(**SIZES))


def mixtral():
    """Its weights are saved under other names, and it hooks its routers on first use."""
    experts = {"num_local_experts": 2, "output_router_logits": True}
    config = MixtralConfig(**SIZES, **experts, num_key_value_heads=2, pad_token_id=0)
    return MixtralForSequenceClassification(config)


def building():
    model = bert()
    model.dropout = Building()
    return model


def train(trial, signals=(), stops_early_at=None, build=bert, **settings):
    rows = [{"input_ids": x, "labels": int(x[0] > 10)} for x in torch.randint(2, 20, (16, 6))]
    model = build()
    arguments = TrainingArguments(
        str(trial.folder),
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        **settings,
    )
    callbacks = [TrialCallback(trial), Signals(trial, signals, stops_early_at)]
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks).train()
    return {name: value.tolist() for name, value in model.state_dict().items()}


BEST = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
# An epoch has four steps. A signal comes during the step of that number.
CASES = {
    "evaluating each epoch": ([2, 4, "evaluating 8", 12], {"eval_strategy": "epoch"}),
    "max_steps": ([3, 7], {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 7}),
    "no evaluation": ([4, 6], {"logging_strategy": "epoch", "save_strategy": "no", "enable_jit_checkpoint": True}),
    "renamed weights": ([2], {"build": mixtral, "logging_strategy": "epoch", "num_train_epochs": 1}),
    "layers that build objects": ([2, 5], {"build": building, "eval_strategy": "epoch"}),
    "saving the best": ([4, 6], {"eval_strategy": "steps", "eval_steps": 2, "stops_early_at": 6, **BEST}),
}  # fmt: skip


def stops(folder, name):
    signals, settings = CASES[name]
    calm = run_to_the_end(train, folder / "calm", **settings)
    stopped = run_to_the_end(train, folder / "stopped", signals=signals, **settings)
    assert (stopped.notes, stopped.attempts) == (calm.notes, len(signals) + 1)
    assert stopped.result == calm.result
    scores = [[(x["step"], x.get("eval_loss")) for x in run.history] for run in (calm, stopped)]
    assert scores[0] == scores[1] != []


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(Annealed(), Merging())

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.layer(x), labels)}


class Patient(TrainerCallback):
    """Early stopping as people write it themselves. It also stops between two evaluations."""

    def on_train_begin(self, args, state, control, **_):
        self.scores = []

    def on_evaluate(self, args, state, control, metrics, **_):
        self.scores.append(metrics["eval_loss"])

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= len(self.scores) == 3


def adapted(trial, signals=(), others=list, **settings):
    """The final model's loss, and the one that the record gets."""
    rows = [{"x": x, "labels": int(x[0] > 0)} for x in torch.randn(16, 7)]
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch"} | settings
    arguments = TrainingArguments(learning_rate=0.01, num_train_epochs=9, use_cpu=True, **settings)
    callbacks = [*others(), TrialCallback(trial), Signals(trial, signals, None)]
    trainer = Trainer(
        Adapted(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks
    )
    trainer.train()
    recorded = trial.stated or trial.history[-1]
    return trainer.predict(rows).metrics["test_loss"], recorded["eval_loss"], recorded["step"]


# The loss falls, so the first evaluation is the "best". An epoch has two steps.
FIRST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
SCORED = {
    "a layer that merges": (["evaluating 4"], {}, 18, 9),
    "the best model": (["evaluating 4", 18], FIRST, 2, 9),
    "early stopping": (["evaluating 4", "evaluating 6"], FIRST | {"eval_on_start": True, "others": lambda: [EarlyStoppingCallback(3)]}, 2, 4),
    "a callback of one's own": ([5], {"eval_strategy": "steps", "eval_steps": 2, "others": lambda: [Patient()]}, 7, 4),
}  # fmt: skip


def scores_its_model(folder, name):
    signals, settings, step, reports = SCORED[name]
    calm = run_to_the_end(adapted, folder / "calm", **settings)
    stopped = run_to_the_end(adapted, folder / "stopped", signals=signals, **settings)
    loss = pytest.approx(calm.result[0], rel=1e-5)
    for run in (calm, stopped):
        assert (run.result, len(run.history)) == ((loss, loss, step), reports)


def refuses_older_names(folder, name):
    def upgraded(trial):
        if not trial.restore():  # the first attempt saves as 0.8 did
            dasktrain.transformers._with_own_names = lambda: lambda save: save
            train(trial, [2], build=mixtral)
        with pytest.raises(TrialError, match="would lose trained weights"):
            train(trial, build=mixtral)

    assert run_to_the_end(upgraded, folder / "run").attempts == 2


def tells_of_a_flaw(folder, name):
    (model := Adapted()).layer.append(Iterating())
    arguments = TrainingArguments(use_cpu=True, num_train_epochs=1)
    rows, trial = [{"x": torch.ones(7), "labels": 0}], FileTrial(folder)
    Trainer(model, arguments, train_dataset=rows, callbacks=[TrialCallback(trial)]).train()
    assert "model.layer.2.noise" in trial.flaw


def refuses_shards(folder, name):
    (trial := FileTrial(folder)).world_size = 2
    trainer = Trainer(Adapted(), TrainingArguments(use_cpu=True), callbacks=[TrialCallback(trial)])
    setattr(trainer, name, True)
    with pytest.raises(TrialError, match="shards"):
        trainer.train()


CHECKS = (
    dict.fromkeys(CASES, stops)
    | dict.fromkeys(SCORED, scores_its_model)
    | dict.fromkeys(["is_fsdp_enabled", "is_deepspeed_enabled"], refuses_shards)
    | {"older names": refuses_older_names, "a flaw": tells_of_a_flaw}
)

if __name__ == "__main__":
    gc.freeze()
    for name in sys.argv[2:] or CHECKS:
        print("checking", name, flush=True)
        (folder := Path(sys.argv[1], name)).mkdir(parents=True)
        CHECKS[name](folder, name)
