"""The contents of an export's `load.json`: what `load.py` needs, with every default filled in."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dasktrain.data.tables.table import missing_of
from dasktrain.errors import InputError
from dasktrain.protocol.members import Member
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.spec.schema.data import builtin_data, builtin_model
from dasktrain.spec.schema.settings import Component


def loader_settings(
    members: Sequence[Member], folder: Path, import_folders: Sequence[str]
) -> dict[str, Any]:
    desc = members[0].desc
    data = Component.model_validate(desc["data"])
    builtin = builtin_data(desc["data"])
    return {
        "import_folders": list(import_folders),
        "data": data.type,
        "data_arguments": builtin.model_dump(mode="json") if builtin else data.arguments,
        "data_seed": desc["data_seed"],
        "missing": sorted(missing_of(builtin.missing)) if builtin else None,
        "members": [_member(each, folder) for each in members],
    }


def _member(member: Member, folder: Path) -> dict[str, Any]:
    model, builtin = (
        Component.model_validate(member.desc["model"]),
        builtin_model(member.desc["model"]),
    )
    try:
        about = json.loads((member.folder / MODEL_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise InputError(f"the model's {MODEL_FILE} is missing or damaged; restore it") from None
    about.pop("trained_rows", None)
    return {
        "share": member.share,
        "weights": str(member.weights.relative_to(folder)),
        "model": model.type,
        "arguments": builtin.model_dump(mode="json") if builtin else model.arguments,
        "about": about,
    }
