"""Putting the report's parts together in one file."""

from __future__ import annotations

import html
import importlib.util
import json
import re
import secrets
from pathlib import Path

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.results.report.contents import contents
from dasktrain.views.records import Describer

_HERE = Path(__file__).parent
_SCRIPTS = (
    *("elements.js", "trials.js", "dialog.js", "tables.js", "trial_tables.js", "axes.js"),
    *("plots.js", "curves.js", "scores.js", "importance.js", "parallel.js", "lineage.js"),
    *("timeline.js", "failures.js", "page.js"),
)


def write_report(describer: Describer) -> Path:
    """Write `RUN/report.html`, and return its path. The run may be live."""
    data = json.dumps(contents(describer), allow_nan=False, separators=(",", ":"))
    name = describer.run.inputs.pipeline.name
    parts = {
        b"title": html.escape(name).encode(errors="backslashreplace"),
        b"style": (_HERE / "style.css").read_bytes(),
        # With no "<" in it, no text of the user's can end the element that holds the data.
        b"data": data.replace("<", "\\u003c").encode(),
        b"plotly": plotly_js(),
        b"script": b"\n".join((_HERE / script).read_bytes() for script in _SCRIPTS),
    }
    pieces = re.split(rb"\{\{ (\w+) \}\}", (_HERE / "template.html").read_bytes())
    pieces[1::2] = [parts[placeholder] for placeholder in pieces[1::2]]

    path = describer.folder.html_report
    # The master and any number of `dasktrain report` commands may be writing at once.
    partial = disk.partial_name(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        disk.remove(partial)
    return path


def plotly_js() -> bytes:
    """The plotly.js that the plotly package ships. Importing plotly to find it would be slow."""
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("the report needs plotly; run `pip install plotly`")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
