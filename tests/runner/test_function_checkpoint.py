import torch

from dasktrain.protocol.trial_files import CHECKPOINT
from dasktrain.runner.saving.function_checkpoint import read_epoch, read_state, write_checkpoint


def test_memory_that_tensors_share_is_written_once_and_shared_again(tmp_path):
    whole = torch.arange(100_000.0)
    write_checkpoint(tmp_path, 3, {"parts": whole.split(5000)})
    assert (tmp_path / CHECKPOINT).stat().st_size < 1.1 * whole.nbytes
    parts = read_state(tmp_path)["parts"]
    assert read_epoch(tmp_path) == 3
    assert torch.equal(torch.cat(parts), whole)
    assert len({part.untyped_storage().data_ptr() for part in parts}) == 1
