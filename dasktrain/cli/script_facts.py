"""What a script's source shows of its options and its scores. The script is never run for this."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.command_line import flattened
from dasktrain.spec.yaml_file import read_file

_SCORE = re.compile(
    r"(?<![\w/])((?:val|valid|validation|dev|eval|test)[_/ ](?:loss|acc|accuracy)|loss)"
    r"(\s*[:=]|\s*\Z|\s+[{%])"
)
_OPTIONAL_RANK = re.compile(rb"""(?:environ\.get|getenv)\(["'](?:LOCAL_)?RANK["'], *-1""")
_SAVED_FILE = re.compile(r"\w[\w./-]*\.(?:pt|pth|ckpt|safetensors)")
_OPTION_CALLS = ("add_argument", "option")  # argparse's and click's


@dataclass
class ScriptFacts:
    options: dict[str, Any] = field(default_factory=dict)
    """The default of each option that takes a value."""
    switches: list[str] = field(default_factory=list)
    required: list[str] = field(default_factory=list)
    uses_hydra: bool = False
    needs_ranks: bool = False
    saved_files: list[str] = field(default_factory=list)
    score: str | None = None
    """The words before the number that looks most like a validation score."""
    score_has_sign: bool = True
    """Whether a colon or an equals sign follows those words."""


def facts_of(script: Path) -> ScriptFacts:
    source, facts = script.read_bytes(), ScriptFacts()
    if script.suffix != ".py":
        return facts
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source, script.name)))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is not valid Python: {error}") from None
    for call in sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda n: n.lineno):
        name = ast.unparse(call.func)
        if name.rpartition(".")[2] in _OPTION_CALLS:
            _add_option(call, facts)
        elif name == "hydra.main":
            facts.uses_hydra, facts.options = True, _hydra_options(call, script.parent)
        facts.needs_ranks |= name.endswith("init_process_group")
    facts.needs_ranks &= not _OPTIONAL_RANK.search(source)
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    facts.saved_files = list(dict.fromkeys(filter(_SAVED_FILE.fullmatch, texts)))
    _find_score(texts, facts)
    return facts


def _keywords(call: ast.Call) -> dict[str | None, Any]:
    return {each.arg: _constant(each.value) for each in call.keywords}


def _constant(node: ast.expr) -> Any:
    with contextlib.suppress(ValueError, TypeError):  # only running the script would tell
        return ast.literal_eval(node)
    return None


def _add_option(call: ast.Call, facts: ScriptFacts) -> None:
    names = [name for name in map(_constant, call.args) if isinstance(name, str)]
    keywords = _keywords(call)
    flag = next((name[2:] for name in names if name.startswith("--")), None)
    is_positional = bool(names) and not names[0].startswith("-")
    if keywords.get("required") or (is_positional and keywords.get("nargs") not in ("?", "*")):
        facts.required.append(f"--{flag}" if flag else names[0])
    if flag and (keywords.get("is_flag") or str(keywords.get("action")).startswith("store_")):
        facts.switches.append(flag)
    elif flag:
        facts.options[flag] = keywords.get("default")


def _hydra_options(call: ast.Call, folder: Path) -> dict[str, Any]:
    """The keys of the main configuration file, and of the groups that its `defaults` choose."""
    keywords = _keywords(call)
    folder /= keywords.get("config_path") or ""
    options = _mapping_in(folder / str(keywords.get("config_name")))
    for entry in options.pop("defaults", None) or ():
        for group, choice in entry.items() if isinstance(entry, dict) else ():
            options.setdefault(group.replace("/", "."), _mapping_in(folder / group / str(choice)))
    options.pop("hydra", None)
    return {name: value for name, value in flattened(options) if value != {}}


def _mapping_in(stem: Path) -> dict[str, Any]:
    file = stem if stem.suffix == ".yaml" else stem.with_name(f"{stem.name}.yaml")
    data = read_file(file).data if file.is_file() else None
    return dict(data) if isinstance(data, dict) else {}


def _find_score(texts: list[str], facts: ScriptFacts) -> None:
    """It prefers a validation score to a test score, and that to a bare loss."""
    found = [(m, text) for text in texts for m in _SCORE.finditer(text)]
    found.sort(key=lambda f: (f[0][1] == "loss", f[0][1].startswith("test"), "loss" not in f[0][1]))
    for match, text in found[:1]:
        facts.score = match[1]
        facts.score_has_sign = text == match[1] or match[2].endswith((":", "="))
