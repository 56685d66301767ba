"""What a running master shows."""

from __future__ import annotations

from dasktrain.cli.summary import summary
from dasktrain.cli.terminal import write_line
from dasktrain.core.run_state import RunState
from dasktrain.store.layout import RunFolder
from dasktrain.store.records import Describer


class Progress:
    def say(self, text: str) -> None:
        write_line(text)

    def show(self, folder: RunFolder, run: RunState) -> None:
        return

    def close(self, folder: RunFolder, run: RunState) -> None:
        write_line("\n" + "\n".join(summary(Describer(folder, run, alive=False))))
