"""What a script's source shows of its options and its scores. The script is never run for this."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from dasktrain.errors import InputError
from dasktrain.scripts.scores.values import LineReader
from dasktrain.spec.schema.command_line import flattened

_SCORE = re.compile(
    r"(?<![\w/])(?P<best>(?:best|min|max|lowest|highest):? )?(?P<words>loss|"
    r"(?:(?P<val>val|valid|validation|dev|eval)|(?P<test>test|testing)|train|training)"
    r"[_/ ](?:loss|(?P<accuracy>acc|accuracy)))(?P<after>\s*[:=]|\s*\Z|\s+[{%])",
    re.IGNORECASE,
)
_TEST_LABEL = re.compile(r"(?<![a-z-])test(?:ing)?(?:[_/ ][\w@ ]+)?\s*[:=]", re.IGNORECASE)
_GLOBAL_PACKAGE = re.compile(rb"#\s*@package\s+_global_")
_OPTIONAL_RANK = re.compile(rb"""(?:environ\.get|getenv)\(["'](?:LOCAL_)?RANK["'], *-1""")
_SAVED_FILE = re.compile(r"\w[\w./-]*\.(?:pt|pth|ckpt|safetensors)")
_OPTION_CALLS = ("add_argument", "option")  # argparse's and click's
_OTHER_PARSERS = {"absl", "draccus", "fire", "hydra", "jsonargparse", "pyrallis", "typer", "tyro"}
_LOG_CALLS = ("add_scalar", "log", "log_dict", "log_metric", "log_metrics")
_VALIDATION = {"val", "valid", "validation", "dev", "eval"}
_HIGHER_IS_BETTER = {
    *("acc", "accuracy", "top1", "f1", "auc", "auroc", "iou", "miou", "dice", "map", "bleu"),
    *("precision", "recall", "psnr", "ssim", "r2", "score", "reward", "return"),
}
_LOWER_IS_BETTER = {"loss", "error", "err", "mse", "rmse", "mae", "ppl", "perplexity", "wer", "fid"}


@dataclass
class ScriptFacts:
    options: dict[str, Any] = field(default_factory=dict)
    """The default of each option that takes a value."""
    switches: list[str] = field(default_factory=list)
    required: list[str] = field(default_factory=list)
    uses_hydra: bool = False
    has_unread_options: bool = False
    """Whether the script imports a parser whose options cannot be read from its source."""
    reads_wandb_config: bool = False
    wandb_defaults: dict[str, Any] = field(default_factory=dict)
    needs_ranks: bool = False
    saved_files: list[str] = field(default_factory=list)
    score: str | None = None
    """The label of the number that looks most like a validation score."""
    score_has_sign: bool = True
    """Whether a colon or an equals sign follows the score's label."""
    objective: str = "val_loss"
    """The metric name under which the score will be read."""
    scores_only_test: bool = False
    """Whether the script shows a test score and no validation score."""
    is_logged: bool = False
    """Whether the score goes to a logger, and not to the output."""

    @property
    def direction(self) -> str:
        words = _words_in(self.objective)
        return "max" if words & _HIGHER_IS_BETTER and not words & _LOWER_IS_BETTER else "min"

    @property
    def takes_only_wandb_config(self) -> bool:
        return self.reads_wandb_config and not (
            self.options or self.switches or self.has_unread_options
        )


def facts_of(script: Path) -> ScriptFacts:
    source, facts = script.read_bytes(), ScriptFacts()
    if script.suffix != ".py":
        return facts
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source, script.name)))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is not valid Python: {error}") from None
    calls = sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda n: n.lineno)
    for call in calls:
        name = ast.unparse(call.func)
        if name.rpartition(".")[2] in _OPTION_CALLS:
            _add_option(call, facts)
        elif name == "hydra.main":
            facts.uses_hydra, facts.options = True, _hydra_options(call, script.parent)
    called = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
    runs_alone = "spawn" in called or _OPTIONAL_RANK.search(source)
    facts.needs_ranks = "init_process_group" in called and not runs_alone
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    facts.saved_files = list(dict.fromkeys(filter(_SAVED_FILE.fullmatch, texts)))
    imported = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    imported += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    facts.has_unread_options = any(name.partition(".")[0] in _OTHER_PARSERS for name in imported)
    _find_wandb_config(nodes, facts)
    _find_score(nodes, facts)
    _find_logged_score(nodes, facts)
    return facts


def _find_wandb_config(nodes: list[ast.AST], facts: ScriptFacts) -> None:
    """Find reads of `wandb.config`, or of the `config` of the run that `wandb.init` returns."""
    inits = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "wandb.init"]
    runs = {"wandb", "wandb.run", *map(ast.unparse, inits)}
    for node in nodes:
        if isinstance(node, ast.Assign) and node.value in inits:
            runs.update(map(ast.unparse, node.targets))
        elif isinstance(node, ast.withitem) and node.context_expr in inits and node.optional_vars:
            runs.add(ast.unparse(node.optional_vars))
    attributes = [n for n in nodes if isinstance(n, ast.Attribute)]
    written = {n.value for n in attributes if n.attr == "update" or isinstance(n.ctx, ast.Store)}
    facts.reads_wandb_config = any(
        n.attr == "config" and ast.unparse(n.value) in runs
        for n in attributes
        if n not in written and isinstance(n.ctx, ast.Load)
    )
    given = [each.value for call in inits for each in call.keywords if each.arg == "config"]
    for node in given if facts.reads_wandb_config else ():
        facts.wandb_defaults |= {key: _constant(value) for key, value in _items(node, nodes)}


def _items(node: ast.expr, nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """The entries of a dict literal, given directly or assigned to the variable `node`."""
    written = [node]
    if isinstance(node, ast.Name):
        assigned = (n for n in nodes if isinstance(n, ast.Assign))
        written = [n.value for n in assigned if ast.unparse(n.targets[0]) == node.id]
    for each in written:
        if isinstance(each, ast.Dict):
            pairs = (
                (key and _constant(key), v) for key, v in zip(each.keys, each.values, strict=True)
            )
            yield from ((key, value) for key, value in pairs if isinstance(key, str))
        elif isinstance(each, ast.Call) and ast.unparse(each.func) == "dict":
            yield from ((pair.arg, pair.value) for pair in each.keywords if pair.arg)


def _words_in(name: str) -> set[str]:
    """The words of a metric's name, with and without trailing digits, as in `f1` and `acc5`."""
    words = re.findall(r"[a-z]+\d*", name.lower())
    return {*words, *(word.rstrip("0123456789") for word in words)}


def _logged_names(nodes: list[ast.AST]) -> Iterator[str]:
    for call in (n for n in nodes if isinstance(n, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _LOG_CALLS:
            named = (
                k.value for k in call.keywords if k.arg in ("tag", "key", "name", "data", "metrics")
            )
            for first in [*call.args, *named][:1]:
                has_a_value = len(call.args) + len(call.keywords) > 1
                if isinstance(name := _constant(first), str) and has_a_value:
                    yield name
                yield from (key for key, _ in _items(first, nodes))


def _find_logged_score(nodes: list[ast.AST], facts: ScriptFacts) -> None:
    """Choose a logged metric as the objective, unless the script prints an equally suitable one."""

    def split(name: str) -> int:
        words = _words_in(name)
        return 0 if words & _VALIDATION else 1 if words & {"test", "testing"} else 2

    def rank(name: str) -> tuple[int, bool, bool]:
        words = _words_in(name)
        # in reinforcement learning, losses are no scores
        is_a_return = bool(words & {"return", "reward"})
        return split(name), not is_a_return, "loss" not in words

    names = [
        name
        for name in _logged_names(nodes)
        if _words_in(name) & (_HIGHER_IS_BETTER | _LOWER_IS_BETTER)
        and "best" not in _words_in(name)
    ]
    if (best := min(names, key=rank, default=None)) is None:
        return
    is_printed = facts.score is not None and facts.score not in names
    if not is_printed or rank(best)[:2] < rank(facts.objective)[:2]:
        facts.score = facts.objective = best
        facts.is_logged = facts.score_has_sign = True
        facts.scores_only_test = split(best) == 1 or (facts.scores_only_test and split(best) > 0)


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
    options = _keys_in(folder / str(keywords.get("config_name")))
    for entry in options.pop("defaults", None) or ():
        for group, choice in entry.items() if isinstance(entry, dict) else ():
            name, _, package = group.partition("@")
            keys = _keys_in(folder / name / str(choice), package or name.replace("/", "."))
            options = keys | options
    return {k: value for k, value in options.items() if value != {} and not k.startswith("hydra.")}


def _keys_in(stem: Path, package: str | None = None) -> dict[str, Any]:
    """A Hydra config's values by dotted path. Unlike a pipeline, it may hold values like `.inf`."""
    file = stem if stem.suffix == ".yaml" else stem.with_name(f"{stem.name}.yaml")
    text = file.read_bytes() if file.is_file() else b""
    try:
        data = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(data, dict):
        return {}
    return dict(flattened({package: data} if package and not _GLOBAL_PACKAGE.match(text) else data))


def _find_score(nodes: list[ast.AST], facts: ScriptFacts) -> None:
    """Choose a printed score: a validation score, or else a test score, or else any loss."""
    prose = [n.value for n in nodes if isinstance(n, ast.Expr)]
    prose += [n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "help"]
    prints = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "print"]
    printed = [argument for call in prints for argument in call.args]
    texts = [
        (node.value, node in printed)
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose
    ]
    found = [
        (match, text == match["words"] and not is_printed)
        for text, is_printed in texts
        for match in _SCORE.finditer(text)
        if not match["best"]
    ]
    has_test = any(m["test"] for m, _ in found) or any(_TEST_LABEL.search(t) for t, _ in texts)
    facts.scores_only_test = has_test and not any(match["val"] for match, _ in found)
    found.sort(key=lambda f: (not f[0]["val"], not f[0]["test"], bool(f[0]["accuracy"]), f[1]))
    for match, is_a_key in found[:1]:
        facts.score = match["words"]
        facts.score_has_sign = is_a_key or match["after"].endswith((":", "="))
        (facts.objective,) = LineReader((), {}).read(f"{facts.score}: 0.5").metrics
