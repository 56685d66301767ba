"""Reading YAML 1.2 and JSON into plain data, with line numbers and within limits."""

from __future__ import annotations

import codecs
import io
import math
import re
from pathlib import Path
from typing import Any, cast

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tokens import ScalarToken

from dasktrain.errors import InputError
from dasktrain.spec.document import Document
from dasktrain.spec.plain import MAX_BYTES, MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_VALUES
from dasktrain.spec.schema.settings import KeyPath

_TAG = "tag:yaml.org,2002:"
_VERSION = re.compile(r"^%YAML[ \t]+(\S+)", re.MULTILINE)
_TEXT = {"str", "timestamp", "value"}
_YAML_1_1_BOOLEANS = {"yes", "no", "on", "off"}
_KNOWN = _TEXT | {"int", "float", "bool", "null", "map", "seq"}


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: is larger than {MAX_BYTES >> 20} MB; is it the right file?")
    is_utf_16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text; save the file as UTF-8") from None
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # in JSON a raw tab can only be whitespace
    return read_text(text, str(path))


def read_text(text: str, label: str) -> Document:
    yaml = YAML(typ="safe", pure=True)
    try:
        root = _compose(yaml, text, label)
    except MarkedYAMLError as error:
        raise InputError(_syntax_error(error, text, label)) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise InputError(f"{label}:{line}: {str(error).splitlines()[0]}; remove it") from None
    except RecursionError:
        raise InputError(f"{label}: is nested more than {MAX_DEPTH} levels deep") from None
    reader = _Reader(yaml, label)
    data = None if root is None else reader.read(root, ())
    return Document(label, data, reader.places, reader.bare_switches)


def _compose(yaml: YAML, text: str, label: str) -> Node | None:
    """Parse the file's only non-empty YAML document. A trailing `---` is tolerated."""
    if (version := _VERSION.search(text)) and version[1] not in ("1.1", "1.2"):
        line = text.count("\n", 0, version.start(1)) + 1
        raise InputError(f"{label}:{line}: YAML {version[1]} is unknown; write 1.2, or remove it")
    documents = yaml.compose_all(_spacing_tabs_as_spaces(text))
    first, *others = [node for node in documents if node.value != "" or node.style] or [None]
    for other in others:
        line = other.start_mark.line + 1
        raise InputError(f"{label}:{line}: a second document begins; remove the --- before it")
    return cast("Node | None", first)


def _spacing_tabs_as_spaces(text: str) -> str:
    """Replace separating tabs with spaces, because YAML allows them but ruamel rejects them."""
    if "\t" not in text:
        return text
    indents = (re.match(r"[ \t]*(?=[^\s#])|", line) for line in text.splitlines(True))
    spaced = "".join(m[0] + m.string[m.end() :].replace("\t", " ") for m in indents if m)
    parts, done = [], 0
    for token in YAML(typ="safe", pure=True).scan(spaced):
        if isinstance(token, ScalarToken) and token.style:  # keep tabs in quotes and blocks
            start, end = token.start_mark.index, token.end_mark.index
            if token.style in "|>":
                start = spaced.find("\n", start, end) + 1 or end
            parts += [spaced[done:start], text[start:end]]
            done = end
    return "".join([*parts, spaced[done:]])


def to_yaml(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    represent = yaml.representer.represent_scalar

    def quoting_switches(tag: Any, value: Any, style: Any = None, **more: Any) -> Any:
        return represent(tag, value, "'" if value.lower() in _YAML_1_1_BOOLEANS else style, **more)

    yaml.representer.represent_scalar = quoting_switches
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def _syntax_error(error: MarkedYAMLError, text: str, label: str) -> str:
    mark = error.problem_mark or error.context_mark
    line = text.splitlines()[mark.line : mark.line + 1]
    if line and re.match(r" *\t", line[0]):
        return f"{label}:{mark.line + 1}: a tab cannot be used for spacing in YAML; use spaces"
    for number, earlier in enumerate(text.splitlines()[: mark.line + 1], 1):
        if "\xa0" in earlier and number >= mark.line:
            return f"{label}:{number}: has a no-break space; type an ordinary space there"
        if earlier.startswith("```"):
            return f"{label}:{number}: is a Markdown fence; remove it"
    started = error.context_mark and error.context_mark.line != mark.line
    context = f" ({error.context} from line {error.context_mark.line + 1})" if started else ""
    return f"{label}:{mark.line + 1}: {error.problem}{context}; check indents, brackets and quotes"


class _Reader:
    """Builds plain data from YAML nodes. Every use of an alias counts towards `MAX_VALUES`."""

    def __init__(self, yaml: YAML, label: str) -> None:
        self.places: dict[KeyPath, str] = {}
        self.bare_switches: dict[KeyPath, str] = {}
        self._constructor = yaml.constructor
        self._label = label
        self._count = self._length = 0
        self._names: dict[KeyPath, object] = {}

    def read(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._error(node, (), f"has over {MAX_VALUES:,} values with aliases expanded")
        self._length += len(node.value) if isinstance(node.value, str) else 0
        if self._length > MAX_EXPANDED_BYTES:
            problem = f"is over {MAX_EXPANDED_BYTES >> 20} MB with aliases expanded"
            raise self._error(node, (), problem)
        if depth > MAX_DEPTH:
            raise self._error(node, path[:3], f"is nested more than {MAX_DEPTH} levels deep")
        kind = str(node.tag).removeprefix(_TAG)
        if kind not in _KNOWN:
            raise self._error(node, path, f"the tag {kind} is not supported; write plain data")
        self.places.setdefault(path, self._place(node))
        is_unquoted = isinstance(node, ScalarNode) and not node.style
        if is_unquoted and node.value.lower() in _YAML_1_1_BOOLEANS:
            self.bare_switches[path] = node.value
        if isinstance(node, MappingNode) and path and isinstance(path[-1], int):
            self._names.update((path, v.value) for k, v in node.value if k.value == "name")
        if isinstance(node, SequenceNode):
            return [self.read(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        try:
            if kind in _TEXT:  # JSON writes an emoji as two escapes, which have to be joined
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            value = self._constructor.construct_object(node)
        except (ValueError, KeyError, IndexError, YAMLError):
            raise self._error(node, path, f"{node.value!r:.40} is not a valid {kind}") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise self._error(node, path, "must be a finite number, as JSON has no other")
        return value

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        bases: list[Node] = []
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                bases += value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                continue
            key = key_node.value
            if str(key_node.tag).removeprefix(_TAG) not in _TEXT:
                shown = key if isinstance(key, str) else "this"
                problem = f"the key {shown} must be text; quote it, and write decimals with a point"
                raise self._error(key_node, path, problem)
            if not key_node.style and value_node.value == "" and re.search("[:=].", key):
                raise self._error(key_node, path, f'"{key}" has no value; write it as key: value')
            if key in own:
                problem = f"is given twice, first on line {lines[key]}; remove one"
                raise self._error(key_node, (*path, key), problem)
            lines[key] = key_node.start_mark.line + 1
            self.places.setdefault((*path, key), self._place(key_node))
            own[key] = self.read(value_node, (*path, key), depth)
        for base in bases:
            if not isinstance(base, MappingNode):
                raise self._error(base, path, "only mappings can be merged with <<")
            for key, value in self.read(base, path, depth).items():
                own.setdefault(key, value)
        return own

    def _place(self, node: Node) -> str:
        return f"{self._label}:{node.start_mark.line + 1}"

    def _error(self, node: Node, path: KeyPath, problem: str) -> InputError:
        names = (self._names.get(path[: i + 1], part) for i, part in enumerate(path))
        dotted = ".".join(str(name) for name in names if isinstance(name, str | int))
        parts = (self._place(node), dotted, problem)
        return InputError(": ".join(part for part in parts if part))
