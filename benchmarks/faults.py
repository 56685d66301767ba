"""The long fault test: `python -m benchmarks.faults [--faults 36] [--seed 0]`."""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.harness import Project, result_of
from tests.nodes.faults import run_with_faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Long enough for the faults, which use up to four epochs each, to reach the second step.
    epochs = max(3, options.faults // 3)
    longer = ["--set", f"defaults.trainer.epochs={max(2, epochs // 2)}"]
    longer += ["--set", f"steps.train.trainer.epochs={2 * epochs}"]
    done: Counter[str] = Counter()

    def tell(kind: str) -> None:
        done[kind] += 1
        print(f"fault {done.total()}: {kind}", flush=True)

    with (
        tempfile.TemporaryDirectory() as base,
        contextlib.closing(Project(Path(base, "calm"))) as calm,
        contextlib.closing(Project(Path(base, "rough"))) as rough,
    ):
        for project in (calm, rough):
            project.copy("tests/sample_projects/fixed")
        calm.run(*longer)
        run_with_faults(rough, options.faults, options.seed, longer, tell)
        rough.assert_no_process_is_left()
        same = result_of(rough.out) == result_of(calm.out)
        attempts = [record.attempts for step in rough.open().values() for record in step.records]
    print(f"{done.total()} faults {dict(done)}; {sum(attempts)} attempts at {len(attempts)} trials")
    print("the result is that of an undisturbed run" if same else "THE RESULT DIFFERS")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
