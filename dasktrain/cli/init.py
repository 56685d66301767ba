"""The `init` command."""

from __future__ import annotations

import shlex
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

_STARTER = Path(__file__).parent / "starter"


def write_starter(folder: Path) -> None:
    files = {folder / path.stem: path for path in sorted(_STARTER.glob("*.template"))}
    try:
        for target in files:
            if target.exists():
                raise InputError(f"{target} exists already; give init a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for target, template in files.items():
            target.write_bytes(template.read_bytes())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give init another folder") from None
    write_line(f"Wrote {' and '.join(map(str, files))}. Next:")
    write_line(f"  dasktrain run {shlex.quote(str(folder / 'pipeline.yaml'))}")


def write_pipeline_for(script: Path) -> None:
    """For a script or a W&B sweep file.

    The project is the current folder if that file lies within it, and else the file's folder.
    """
    from dasktrain.scripts.init.facts import facts_of
    from dasktrain.scripts.init.pipeline import pipeline_text
    from dasktrain.scripts.init.sweep_file import pipeline_text_of

    is_below = not script.is_absolute() and ".." not in script.parts
    project = Path() if is_below else script.parent
    target = project / "pipeline.yaml"
    try:
        if script.suffix.lower() in (".yaml", ".yml", ".json"):
            facts, text = None, pipeline_text_of(script, project)
        else:
            facts = facts_of(script)
            text = pipeline_text(script.relative_to(project), facts)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{target} exists already; move it away, or edit it") from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    if facts and facts.scores_only_test:
        write_line(f"{script} shows a test score and no validation score, so choose objectives.")
    origin = "guesses from the script's source" if facts else "translates the sweep"
    write_line(f"Wrote {target}. It {origin}, so read it. Then:")
    write_line(f"  dasktrain run {shlex.quote(str(target))} --smoke")
