"""The process that `dasktrain.run` starts its master in."""

from __future__ import annotations

import os
import pickle
import sys

from dasktrain.cli.progress import Progress
from dasktrain.errors import DasktrainError
from dasktrain.master.launch import launch
from dasktrain.runner import linux


def main(descriptor: int) -> None:
    linux.die_with_parent()
    os.set_inheritable(descriptor, False)
    answer: object
    try:
        answer = launch(pickle.load(sys.stdin.buffer), Progress()).root
    except DasktrainError as error:
        answer = error
    with open(descriptor, "wb") as file:
        pickle.dump(answer, file)
