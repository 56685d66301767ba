"""All that users' programs and files can rely on, as one line of text for each item."""

import ast
import dataclasses
import hashlib
import importlib
import inspect
from pathlib import Path

import typer.main

import dasktrain
import dasktrain.lightning
import dasktrain.transformers
from dasktrain.cli.commands import app
from dasktrain.core.state.events import EVENTS
from dasktrain.spec.json_schema import pipeline_schema

# Job scripts, exported models and pickled code name these by their module paths.
STORED_PATHS = (
    "dasktrain.cli.job:main",
    "dasktrain.spec.pickling:_cached",
    "dasktrain.spec.pickling:_with_source",
)


def surface():
    return sorted({*_python(), *_stored_paths(), *_commands(), *_pipeline_keys(), *_events()})


def inherited_hooks():
    """The hooks that the Lightning callback has from its library, whether or not it overrides them."""
    hooks = inspect.getmembers(dasktrain.lightning.TrialCallback, inspect.isfunction)
    for name, hook in hooks:
        path = f"dasktrain.lightning.TrialCallback.{name}"
        yield from (f"python {path}", *_arguments(path, hook))


def protocol():
    """A hash of the code that master and workers have to share, without its comments."""
    files = sorted(Path(dasktrain.__file__).parent.glob("protocol/*.py"))
    tree = ast.parse("\n".join(file.read_text() for file in files))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Name("_doc_")
    words = (each for each in ast.unparse(tree).split() if each != "_doc_")
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _python():
    for module in (dasktrain, dasktrain.lightning, dasktrain.transformers):
        for name in module.__all__:
            found, path = getattr(module, name), f"{module.__name__}.{name}"
            # Pickled code holds the defining module, and its hash covers that too.
            yield f"python {path} is defined in {found.__module__}"
            yield from _members(path, found) if inspect.isclass(found) else _arguments(path, found)


def _members(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dasktrain")]
    yield from (f"python {path} is a {base.__name__}" for base in ours[1:])
    for base in ours:
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if not name.startswith("_"):
                yield f"python {path}.{name}"
                if inspect.isfunction(method := vars(base).get(name)):
                    yield from _arguments(f"{path}.{name}", method)


def _arguments(path, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "by name" if each.kind is each.KEYWORD_ONLY else f"at {position}"
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"python {path}({each.name}{default}) {place}"


def _stored_paths():
    for path in STORED_PATHS:
        module, _, name = path.partition(":")
        if hasattr(importlib.import_module(module), name):
            yield f"stored {path}"
    models = importlib.import_module("dasktrain.training.models")
    for name, kind in inspect.getmembers(models, inspect.isclass):
        if kind.__module__ == models.__name__:
            yield f"stored {models.__name__}:{name}"


def _commands():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        words = [f"argument {position}" for position in range(len(arguments))]
        words += [flag for each in command.params if each not in arguments for flag in each.opts]
        yield from (" ".join(filter(None, ("command", name, word))) for word in ("", *words))


def _pipeline_keys():
    schema = pipeline_schema()
    for group, definition in {"Pipeline": schema, **schema["definitions"]}.items():
        for key, value in definition.get("properties", {}).items():
            yield f"key {group}.{key}"
            if "default" in value:
                yield f"key {group}.{key} defaults to {value['default']!r}"
            for option in value.get("anyOf", ()):
                yield from (f"key {group}.{key} may be {word}" for word in option.get("enum", ()))


def _events():
    for name, kind in EVENTS.items():
        for field in dataclasses.fields(kind):
            required = field.default is field.default_factory is dataclasses.MISSING
            yield f"event {name}.{field.name}" + (" is required" if required else "")
