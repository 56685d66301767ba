"""Fused trials give the plain trainer's results, and the same bits wherever they sit."""

import json

import pytest
import torch

from dasktrain.fusion.batching import operators
from tests.fusion.local_group import run_group
from tests.training.local_trial import Killed

pytestmark = pytest.mark.filterwarnings("error")

ZOO = "tests.fusion.zoo"
BASE = {"epochs": 2, "batch_size": 14, "weights": "last", "optimizer": {"type": "sgd", "lr": 0.05}}
ADAM = {"type": "adam", "lr": 0.01}


def case(model, data="points", **trainer):
    model = model if isinstance(model, dict) else {"type": f"{ZOO}:{model}"}
    return {"model": model, "data": f"{ZOO}:{data}", "trainer": trainer}


CASES = {
    "mlp": case("mlp", optimizer=ADAM),
    "dropout": case({"type": f"{ZOO}:mlp", "dropout": 0.3}),
    "norms": case("normed", optimizer=ADAM),
    "a last batch of one row": case("normed", batch_size=37),
    "built-in mlp": case({"type": "mlp", "width": 9, "dropout": 0.1}),
    "built-in cnn": case({"type": "cnn", "width": 3}, "images"),
    "residual": case("Residual", "images"),
    "encoder": case("Encoder", "words"),
    "decoder": case("Decoder", "texts"),
    "recurrent": case("Recurrent", "words"),
    "odd": case("Odd", optimizer={"type": "adamw", "lr": 0.01, "weight_decay": 0.3}),
    "own loss": case("Variational", "records", loss="model"),
    "plain numbers that differ": case("Apart"),
    "a buffer that Python reads": case("Reading"),
    "its own train()": case("Merging"),
    "dropout over several turns": case("probability", "yes_or_no", loss="bce", batch_size=2),
    "lazy, and recomputed": case("Recomputing"),
    "hugging face": case("bert", "padded_words", loss="model"),
    "regression": case({"type": f"{ZOO}:mlp", "outputs": 1}, "amounts", loss="huber"),
    "narrow": case("Narrow", "amounts"),
    "class weights": case("mlp", loss={"type": "cross_entropy", "weight": [1, 2, 3]}),
    "transform": case("mlp", transform={"train": f"{ZOO}:jitter"}),
    "clipping": case("mlp", clip_norm=0.2, clip_value=0.05),
    "amsgrad": case(
        "normed", optimizer=ADAM | {"amsgrad": True, "weight_decay": 0.1}, no_decay=True
    ),
    "momentum": case(
        "mlp", optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.8, "dampening": 0.3}
    ),
    "one cycle": case("mlp", optimizer=ADAM, scheduler="one_cycle"),
    "warm-up": case("mlp", epochs=4, warmup=8, scheduler={"type": "step", "step_size": 1}),
    "early stopping": case(
        "mlp",
        epochs=30,
        weights="best",
        early_stopping={"patience": 3, "min_delta": 0.05},
        scheduler={"type": "plateau", "patience": 0, "threshold": 0.05},
        metrics=["f1", "accuracy"],
        validate_every=2,
    ),
}


@pytest.fixture
def make(trial):
    def make(desc, seed=7, **changes):
        trainer = BASE | desc["trainer"] | changes
        return trial(trainer, model=desc["model"], data=desc["data"], seed=seed)

    return make


def assert_same_bits(one, other):
    assert one.error is other.error is None
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)
    assert one.reports == other.reports


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_plain_trainer_and_has_the_same_bits_in_any_place(make, name):
    desc = CASES[name]
    first, last, plain = make(desc, fuse=5), make(desc, fuse=5), make(desc).run()
    others = [make(desc, seed, fuse=5, epochs=2 + seed, warmup=None) for seed in range(4)]
    run_group([first])
    run_group([*others, last], joins_at=[0, 0, 0, 1, 1])

    assert_same_bits(first, last)
    torch.testing.assert_close(first.weights, plain.weights, rtol=1e-4, atol=2e-5)
    assert first.reports == [pytest.approx(row, rel=1e-4) for row in plain.reports]
    assert first.performance == pytest.approx(plain.performance, rel=1e-4)
    stats = [json.loads((each.folder / "stats.json").read_text()) for each in (first, plain)]
    assert [stats[0][key] for key in ("steps", "classes")] == [
        stats[1][key] for key in ("steps", "classes")
    ]
    assert all(each.error is None for each in others)
    assert others[0].reports != first.reports


@pytest.mark.parametrize(
    "name",
    ["norms", "dropout", "momentum", "one cycle", "amsgrad", "odd", "a buffer that Python reads"],
)
def test_after_a_kill_it_goes_on_elsewhere_with_the_same_bits(make, name):
    whole, broken, neighbour = (
        make(CASES[name], seed, fuse=3, epochs=4, checkpoint_seconds=0) for seed in (7, 7, 1)
    )
    broken.kill_at = 3
    run_group([whole, broken])
    assert isinstance(broken.error, Killed) and broken.committed == 2

    broken.kill_at = None
    run_group([neighbour, broken], joins_at=[0, 1])

    assert_same_bits(whole, broken)


def test_neighbours_may_differ_in_the_numbers_of_their_optimizers(make):
    changes = [
        {"optimizer": ADAM | {"betas": [0.5, 0.9], "eps": 1e-3}, "clip_norm": 0.1},
        {"optimizer": ADAM | {"lr": 0.03, "weight_decay": 0.2}, "clip_norm": 9, "warmup": 4},
        {"optimizer": ADAM, "clip_norm": 0.3, "scheduler": "cosine", "epochs": 3},
    ]
    fused = run_group([make(CASES["mlp"], fuse=3, **each) for each in changes])

    assert len(fused[0].cache["stacks"]) == 1
    for one, each in zip(fused, changes, strict=True):
        torch.testing.assert_close(one.weights, make(CASES["mlp"], **each).run().weights)


def test_dropout_masks_differ_between_trials(make, trial):
    """They begin with the same weights, and see the same rows in the same order."""
    parent = make(CASES["dropout"]).run().record()

    def weights(dropout):
        settings = BASE | {"fuse": 2, "loader": {"shuffle": False}}
        keys = {"model": {"type": f"{ZOO}:mlp", "dropout": dropout}, "data": f"{ZOO}:points"}
        pair = run_group([trial(settings, seed=seed, parent=parent, **keys) for seed in (1, 2)])
        return [each.weights["3.weight"] for each in pair]

    assert torch.equal(*weights(0.0))
    assert not torch.allclose(*weights(0.3), atol=1e-3)


def test_folds_with_more_or_fewer_batches_keep_their_own_statistics(make):
    def fold(number, **changes):
        one = make(CASES["norms"], **changes, batch_size=8)
        one.desc |= {"data": {"type": f"{ZOO}:points", "rows": 74}}
        one.desc |= {"fold": number, "folds": {"k": 3}}
        return one

    together = run_group([fold(number, fuse=3) for number in range(3)])

    assert len({tuple(each.weights["1.running_mean"].tolist()) for each in together}) == 3
    for number, one in enumerate(together):
        assert_same_bits(one, *run_group([fold(number, fuse=3)]))
        torch.testing.assert_close(one.weights, fold(number).run().weights, rtol=1e-3, atol=1e-4)


def test_a_trial_that_diverges_changes_no_other(make):
    desc = CASES["regression"] | {"trainer": {"loss": "mse", "epochs": 4, "clip_norm": 1e30}}
    wild = make(desc, 1, fuse=2, optimizer={"type": "sgd", "lr": 1e30})
    calm, late, alone, late_alone = (make(desc, seed, fuse=2) for seed in (2, 3, 2, 3))

    run_group([wild, calm, late], joins_at=[0, 0, 2])

    assert "the training loss is not finite" in str(wild.error)
    assert_same_bits(calm, *run_group([alone]))
    assert_same_bits(late, *run_group([late_alone]))


def test_a_word_that_is_out_of_range_is_not_looked_up_in_a_neighbours_table(make):
    desc = case("Encoder", "with_an_unknown_word")

    with pytest.raises(RuntimeError, match="index 12 is out of bounds"):
        run_group([make(desc, fuse=2)])


def test_bf16_is_near_the_plain_trainer(make):
    (fused,) = run_group([make(CASES["mlp"], fuse=2, precision="bf16")])
    plain, exact = make(CASES["mlp"], precision="bf16").run(), make(CASES["mlp"]).run()

    torch.testing.assert_close(fused.weights, plain.weights, rtol=0, atol=0.01)
    assert not torch.allclose(fused.weights["0.weight"], exact.weights["0.weight"], atol=1e-6)


@pytest.mark.parametrize("name", ["mlp", "norms"])
def test_no_operation_of_a_common_model_is_done_slot_by_slot(make, monkeypatch, name):
    slow, original = [], operators.slot_by_slot
    monkeypatch.setattr(
        operators,
        "slot_by_slot",
        lambda *given: slow.append(given[0].operator) or original(*given),
    )
    run_group([make(CASES[name], fuse=4)])

    assert [each for each in slow if "batch_norm" not in str(each)] == []


REFUSALS = {
    "branch": r"`case \"branch\" if x.sum\(\) > 0:` \(zoo.py, line \d+\) reads a tensor's value",
    "numpy": r"x.numpy\(\).* reads a tensor's value",
    "list": r"torch.tensor.* reads a tensor's value",
    "mask": r"x\[x > 0\].* whose shape depends on the data",
    "random": "draws from random or NumPy",
    "counter": "each batch changes the model's attribute calls",
    "own dice": "each batch changes the model's attribute dice",
    "epochs": "each epoch changes the model's attribute counts",
    "buffer": "uses a tensor from the batch before",
    "old constructor": "does other operations from one batch to the next",
    "recomputed": "seeds or rewinds torch's generator",
    "first batch": "Unfusable sets parameters from the first batch",
    "read and written": "reads a buffer that the model changes",
    "carried": "uses a tensor from the batch before",
    "generator": "draws from a generator of its own",
}


@pytest.mark.parametrize(
    ("desc", "cause"),
    [
        *((case({"type": f"{ZOO}:Unfusable", "how": how}), why) for how, why in REFUSALS.items()),
        (case("mlp", "stream"), "is an IterableDataset"),
        (case("Recurrent", "words", loader={"collate_fn": f"{ZOO}:cropped"}), "differ in shape"),
    ],
)
def test_what_cannot_be_fused_is_refused_with_its_cause(make, desc, cause):
    make(desc).run()

    for refused in run_group([make(desc, seed, fuse=2) for seed in (1, 2)]):
        with pytest.raises(Exception, match=f"^trainer.fuse: .*{cause}.*set trainer.fuse to 1"):
            raise refused.error
