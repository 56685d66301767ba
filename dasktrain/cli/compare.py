"""The implementation of `dasktrain compare`, which prints several runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from dasktrain import disk
from dasktrain.cli.summary import aligned
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError
from dasktrain.results.comparing import Comparison
from dasktrain.results.comparison_page import page_of
from dasktrain.store.layout import refuse_as_output

_WIDEST_CELL = 60


def print_comparison(run_folders: Sequence[Path], html: Path | None) -> None:
    comparison = Comparison.of(run_folders)
    if html:
        refuse_as_output(html, "--html")
        if html.exists() and not html.is_file():
            raise InputError(f"{html} is not a regular file; give --html a file's name")
        if html.exists() and html.suffix.lower() not in ("", ".html", ".htm"):
            raise InputError(f"{html} exists, and is not HTML; give --html another name")
        try:
            disk.write(html.resolve(), page_of(comparison))
        except OSError as error:
            raise InputError(f"{html}: {error.strerror}") from None
    blank = [""] * len(comparison.labels)
    table = [["", *comparison.labels]]
    for section in comparison.sections():
        table.append([section.title, "" if section.rows else section.if_empty, *blank[1:]])
        for row in section.rows:
            cells = (
                _cut(cell) + (" *" if run in row.best else "") for run, cell in enumerate(row.cells)
            )
            table.append([f"  {_cut(row.name)}", *cells])
    notes = ["* the best value of an objective", *([f"Wrote {html}"] if html else [])]
    write_line("\n".join([*aligned(table), *notes]), is_result=True)


def _cut(text: str) -> str:
    half = _WIDEST_CELL // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[: half - 3]}...{text[-half:]}"
