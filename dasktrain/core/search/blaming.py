"""Failing a run with the traceback of its sampler or pruner, which may be the user's own."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from dasktrain.errors import RunFailed

_THIS_PACKAGE = __file__.rpartition("/")[0] + "/"


@contextlib.contextmanager
def blaming(which: str) -> Iterator[None]:
    """Turn an exception into a `RunFailed` that names `which`, without its callers' frames."""
    try:
        yield
    except RunFailed:
        raise
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [f for f in report.stack if not f.filename.startswith(_THIS_PACKAGE)]
        raise RunFailed(f"the {which} failed:\n{''.join(report.format()).rstrip()}") from error
