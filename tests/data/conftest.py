from tests.training.conftest import one_thread, trial

__all__ = ["one_thread", "trial"]
