"""The process that `dasktrain.run` starts its master in."""

from __future__ import annotations

import os
import pickle
import sys

from dasktrain.cli.main import interruptible


def main(descriptor: int) -> None:
    interruptible(lambda: _serve(descriptor))


def _serve(descriptor: int) -> None:
    from dasktrain.runner import linux

    linux.die_with_parent()
    os.set_inheritable(descriptor, False)

    from dasktrain.cli.progress import Progress
    from dasktrain.errors import DasktrainError
    from dasktrain.launch.launch import launch

    answer: object
    try:
        answer = launch(pickle.load(sys.stdin.buffer), Progress()).root
    except DasktrainError as error:
        answer = error
    with open(descriptor, "wb") as file:
        pickle.dump(answer, file)
