"""The trainer's GPU paths, on a machine without one."""

import subprocess
import sys

from tests.training.local_trial import REPOSITORY


def test_on_a_mock_gpu(tmp_path):
    tests = ["tests/training/on_mock_gpu.py", "-q", "--tb=short", f"--basetemp={tmp_path / 'own'}"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
