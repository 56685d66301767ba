"""The callbacks keep the model that their score was reported for, through a pause and a kill."""

import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_the_kept_model_is_the_scored_one(tmp_path, library):
    pytest.importorskip(library)
    command = [sys.executable, "-m", f"tests.api.{library}_scores", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
