"""What users' models return and their loaders give, beyond plain tensors."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from dasktrain.training.loading.batches import to_device
from tests.training import project
from tests.training.project import own

QUICK = {"epochs": 1}
ELSEWHERE = torch.device("meta")


@pytest.mark.parametrize("kind", ["ByAttribute", "Fields"])
def test_outputs_keep_their_class(trial, kind):
    reading = {"loss": own("logits_loss"), "predict": own("logits_class"), "metrics": "accuracy"}
    done = trial(QUICK | reading, model=own("Wrapping", kind=kind)).run()
    assert done.performance == trial(QUICK).run().performance


def test_every_kind_of_input_reaches_the_device():
    class Graph:
        nodes = torch.ones(2)

        def to(self, device):
            self.nodes = self.nodes.to(device)
            return self

    packed = pack_sequence([torch.ones(2, 3, dtype=torch.float64)])
    inputs = {"packed": packed, "fields": project.Fields(torch.ones(2)), "graph": Graph()}
    packed, fields, graph = to_device(inputs, ELSEWHERE, torch.float32).values()
    assert {packed.data.device, fields.logits.device, graph.nodes.device} == {ELSEWHERE}
    assert (packed.data.dtype, packed.batch_sizes.tolist()) == (torch.float32, [1, 1])


def test_batches_from_workers_leave_no_files_open(trial):
    settings = QUICK | {"predict": own("always_two"), "metrics": [own("open_files")]}
    scores = trial(settings | {"loader": {"val": {"num_workers": 1, "batch_size": 1}}}).run()
    assert scores.performance["val_open_files"] < scores.performance["train_open_files"] + 35


def test_a_regression_that_was_trained_under_attack_can_be_evaluated(trial, capsys):
    settings = QUICK | {"adversarial": {"eps": 0.1, "steps": 1}}
    done = trial(settings, model="mlp", data=own("blobs", task="regression")).run()
    assert done.evaluate().performance["val_mae"] == done.performance["val_mae"]
    assert "test is not scored under attack" in capsys.readouterr().out
