"""Assembling an HTML page, with its data, styles and scripts, in one file."""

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
    page = fill_template(
        "template.html",
        title=html.escape(describer.run.inputs.pipeline.name),
        # Escaping "<" keeps the user's text from ending the element that holds the data.
        data=data.replace("<", "\\u003c"),
        script="\n".join((_HERE / script).read_text("utf-8") for script in _SCRIPTS),
    )
    path = describer.folder.html_report
    # The master and any number of `dasktrain report` commands may be writing at once.
    partial = disk.partial_name(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    try:
        with partial.open("xb") as file:
            file.write(page)
        partial.replace(path)
    finally:
        disk.remove(partial)
    return path


def fill_template(template: str, **texts: str) -> bytes:
    """A page in which each `{{ name }}` is replaced by its text, the style sheet or plotly.js."""
    values = {name.encode(): text.encode(errors="backslashreplace") for name, text in texts.items()}
    values |= {b"style": (_HERE / "style.css").read_bytes(), b"plotly": _plotly_js()}
    return re.sub(rb"\{\{ (\w+) \}\}", lambda m: values[m[1]], (_HERE / template).read_bytes())


def _plotly_js() -> bytes:
    """The plotly.js that the plotly package ships. Importing plotly to find it would be slow."""
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("the report needs plotly; run `pip install plotly`")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
