"""Models that compute their own loss, and outputs that have `logits`."""

import json

import pytest
import torch
import transformers
from torch import nn

from dasktrain.errors import SettingError, TrialError
from dasktrain.seeds import seed_all
from dasktrain.training.scoring import metrics
from dasktrain.training.scoring.task import Task
from tests.training.project import own, rows
from tests.training.test_resume import assert_identical

SETTINGS = {
    "loss": "model",
    "epochs": 2,
    "batch_size": 8,
    "optimizer": {"type": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "no_decay": True,
    "warmup": 2,
    "clip_norm": 1.0,
    "weights": "last",
    "loader": {"shuffle": False},
}


def here(name, **arguments):
    return {"type": f"{__name__}:{name}", **arguments}


def classifier(dropout=0.0):
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        num_labels=3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertForSequenceClassification(config)


def language_model(dropout=0.0):
    sizes = {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    dropouts = {"resid_pdrop": dropout, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, **tokens))


def texts(model):
    """Tokens that count upwards, padded to eight."""

    def sample(number):
        mask = (torch.arange(8) < 3 + number % 6).long()
        tokens = (number + torch.arange(8)) % 20 * mask
        labels = {"labels": tokens.masked_fill(mask == 0, -100)}
        labels = {"label": number % 20 % 3} if model == "classifier" else labels
        return {"input_ids": tokens, "attention_mask": mask, **labels}

    return {"train": [*map(sample, range(30))], "val": [*map(sample, range(30, 41))]}


def collated(samples):
    batch = torch.utils.data.default_collate(samples)
    return {"labels" if key == "label" else key: value for key, value in batch.items()}


def plain_loop(name):
    seed_all(7)
    model, train = globals()[name]().train(), texts(name)["train"]
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused=True)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2))
    for start in [*range(0, 30, 8)] * 2:
        optimizer.zero_grad()
        model(**collated(train[start : start + 8])).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warm_up.step()
    return model.eval()


@pytest.mark.parametrize("name", ["classifier", "language_model"])
def test_a_transformers_model_learns_what_a_plain_loop_does(trial, name):
    done = trial(SETTINGS, model=here(name), data=here("texts", model=name)).run()
    plain = plain_loop(name)
    torch.testing.assert_close(done.weights, plain.state_dict(), atol=0, rtol=0)

    loaded, batch = globals()[name]().eval(), collated(texts(name)["val"])
    loaded.load_state_dict(torch.load(done.root / "model.pt", weights_only=True))
    outputs, labels = loaded(**batch), batch["labels"]
    predicted = outputs.logits.argmax(-1)
    if name == "language_model":
        predicted, labels = predicted[:, :-1], labels[:, 1:]
        assert done.weights["lm_head.weight"].is_set_to(done.weights["transformer.wte.weight"])
    accuracy = (predicted == labels)[labels != -100].double().mean()
    expected = {"val_loss": outputs.loss.item(), "val_accuracy": accuracy.item()}
    for found in (done.performance, done.evaluate().performance):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["classifier", "language_model"])
def test_a_transformers_model_goes_on_exactly(trial, name):
    settings = SETTINGS | {"loader": {}, "checkpoint_seconds": 1e-9, "validate_steps": 3}
    more = {"model": here(name, dropout=0.2), "data": here("texts", model=name)}
    resumed = trial(settings, **more).run_with_kills_at_steps([1, 2, 3, 7])
    assert_identical(resumed, trial(settings, **more).run())


def test_logits_meet_a_loss_of_torchs_and_are_the_predictions(trial):
    data = here("texts", model="classifier")
    by_model = trial(SETTINGS, model=here("classifier"), data=data).run()
    by_trainer = trial(SETTINGS | {"loss": None}, model=here("classifier"), data=data).run()
    assert by_trainer.performance == pytest.approx(by_model.performance, rel=1e-4)
    batch = collated(texts("classifier")["val"])
    labels = batch.pop("labels")
    predicted = by_model.record().predict(batch)
    accuracy = (torch.tensor(predicted) == labels).double().mean().item()
    assert accuracy == pytest.approx(by_model.performance["val_accuracy"])


def test_a_causal_model_is_not_taught_to_copy_its_input(trial):
    more = {"model": here("language_model"), "data": here("texts", model="language_model")}
    with pytest.raises(TrialError, match=r"set trainer\.loss to model"):
        trial({}, **more).run()


def ragged():
    sample = lambda n: {"input_ids": list(range(1, 3 + n % 4)), "label": n % 4 % 3}  # noqa: E731
    return {"train": [*map(sample, range(20))], "val": [*map(sample, range(8))]}


def padded(samples):
    tokens = [torch.as_tensor(each["input_ids"]) for each in samples]
    batch = {"input_ids": nn.utils.rnn.pad_sequence(tokens, batch_first=True)}
    labels = [each["label"] for each in samples if "label" in each]
    return batch | ({"labels": torch.tensor(labels)} if labels else {})


def test_samples_of_different_lengths_need_a_collator_which_predict_uses_too(trial):
    more = {"model": here("classifier"), "data": here("ragged")}
    with pytest.raises(TrialError, match="collate_fn that pads them"):
        trial(SETTINGS, **more).run()
    done = trial(SETTINGS | {"loader": {"collate_fn": here("padded")}}, **more).run()
    samples = [{"input_ids": each["input_ids"]} for each in ragged()["val"]]
    model = classifier().eval()
    model.load_state_dict(done.weights)
    expected = model(**padded(samples)).logits.argmax(1).tolist()
    for given in (samples, padded(samples)):
        assert done.record().predict(given) == expected


def test_a_tuple_of_logits_and_loss_is_understood(trial):
    own_loss = trial({"loss": "model", "epochs": 2}, model=own("LogitsThenLoss")).run()
    assert_identical(own_loss, trial({"epochs": 2}).run())


class Autoencoder(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return {"loss": (super().forward(x) - x).square().mean()}


def unlabelled():
    return {"train": [{"x": each} for each in rows(50, 0)[0]]}


def test_samples_need_no_target(trial):
    settings = {"loss": "model", "optimizer": {"lr": 0.1}, "transform": own("jitter")}
    done = trial(settings, model=here("Autoencoder"), data=here("unlabelled")).run()
    assert done.performance.keys() == {"train_loss", "val_loss"}
    assert done.reports[-1]["val_loss"] < done.reports[0]["val_loss"] / 2
    assert json.loads((done.folder / "model.json").read_text())["task"] == "other"


def without_labels():
    return {"train": [{"input_ids": each["input_ids"]} for each in texts("classifier")["train"]]}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {"model": here("classifier"), "data": here("without_labels")},
            "only if the batch has labels",
        ),
        ({"model": own("net")}, "forward takes no labels"),
        (
            {"model": own("TwoInputs"), "data": own("blobs", form="named")},
            "forward takes no labels",
        ),
        ({"model": "mlp"}, "a built-in model computes no loss"),
    ],
)
def test_a_model_without_a_loss_is_told_so(trial, more, message):
    with pytest.raises((TrialError, SettingError), match=message):
        trial({"loss": "model"}, **more).run()


def test_nested_outputs_are_held_by_their_size(trial, monkeypatch):
    monkeypatch.setattr(metrics, "_MAX_HELD_VALUES", 160)
    counted, predictions = [], Task.predictions
    add = metrics.Tally.add
    monkeypatch.setattr(metrics.Tally, "add", lambda *each: (counted.append("add"), add(*each)))
    monkeypatch.setattr(Task, "predictions", lambda *x: counted.append("count") or predictions(*x))
    settings = {"epochs": 1, "loss": own("logits_loss"), "predict": own("logits_class")}
    settings |= {"metrics": ["accuracy"]}
    trial(settings, model=own("Wrapping", kind="Fields"), data=own("blobs", count=200)).run()
    assert counted[:4] == ["add", "add", "count", "count"]  # a batch has 96 values
