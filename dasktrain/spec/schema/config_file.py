"""Writing a trial's params into a script's YAML, JSON or TOML config, preserving other values."""

from __future__ import annotations

import codecs
import copy
import io
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from dasktrain.errors import SettingError

_SHOWN_KEYS = 40
_PLAIN, _QUOTED = "?plain", "?quoted"
"""Placeholder tags for untagged YAML nodes, which keep PyYAML from resolving their types."""


class _Json:
    """The JSON config format, and the base of the others: parsing, dumping and editing nodes."""

    def load(self, text: str) -> Any:
        """Parse a config file into its root node. Raises `ValueError` for bad syntax."""
        return json.loads(text)

    def dump(self, root: Any, original: str) -> str:
        text = json.dumps(root, indent=2, ensure_ascii=original.isascii())
        tokens = r'"(?:\\.|[^"\\])*"|([\d.]+e[+-]\d+)'  # some scripts read JSON with PyYAML
        return re.sub(tokens, lambda m: _with_a_point(m[1]) if m[1] else m[0], text) + "\n"

    def children(self, node: Any) -> Mapping[str, Any]:
        if isinstance(node, list):
            return {str(index): item for index, item in enumerate(node)}
        return node if isinstance(node, Mapping) else {}

    def with_child(self, node: Any, key: str, child: Any) -> Any:
        node[int(key) if isinstance(node, list) else key] = child
        return node

    def node_for(self, value: Any, old: Any) -> Any:
        """The node that replaces `old`. Raises `ValueError` if the format cannot hold `value`."""
        return value


class _Toml(_Json):
    def load(self, text: str) -> Any:
        import tomllib

        return tomllib.loads(text)

    def dump(self, root: Any, original: str) -> str:
        import tomlkit

        return tomlkit.dumps(root)

    def node_for(self, value: Any, old: Any) -> Any:
        if value is None:
            raise ValueError("TOML has no null")
        for child in self.children(value).values():
            self.node_for(child, None)
        return value


class _Yaml(_Json):
    """The YAML config format, edited as a node graph so that scalars keep their quotes and tags.

    Values such as `no`, `1e-3` and `!include` therefore keep their meaning for the script's loader.
    Nodes on the path to a param are copied, so other keys that alias them are unaffected.
    """

    def load(self, text: str) -> Any:
        import yaml

        try:
            loader = yaml.SafeLoader(text)
            loader.resolve = _unresolved
            return loader.get_single_node()
        except yaml.YAMLError as error:
            said = re.sub(r'in "<unicode string>", ([^:\n]*)(:\n.*\n *\^)?', r"at \1", str(error))
            raise ValueError(" ".join(said.split())) from None

    def dump(self, root: Any, original: str) -> str:
        import yaml

        # Hydra reads `# @package` from the leading comments.
        head = re.match(r"(?:(?:[ \t]*(?:#.*)?|%YAML.*)\n)*", original)
        assert head is not None
        text = io.StringIO()
        text.write(head[0] + ("---\n" if "%YAML" in head[0] else ""))
        dumper = yaml.SafeDumper(text, allow_unicode=not original.isascii(), width=2**30)
        dumper.resolve = _unresolved
        dumper.open()
        dumper.serialize(root)
        dumper.close()
        return text.getvalue()

    def children(self, node: Any) -> Mapping[str, Any]:
        if node is None or node.id != "mapping":
            return super().children(node and node.value)
        own, merged = {}, dict[str, Any]()
        for key, child in node.value:
            if (key.tag, key.value) == (_PLAIN, "<<"):
                for base in reversed(child.value if child.id == "sequence" else [child]):
                    merged |= self.children(base)
            elif key.id == "scalar":
                own[key.value] = child
        return merged | own

    def with_child(self, node: Any, key: str, child: Any) -> Any:
        import yaml

        if node.id == "sequence":
            items = [child if str(i) == key else item for i, item in enumerate(node.value)]
        else:  # a key that two mappings shared would be written as an alias
            items = [(copy.copy(name), child if name.value == key else v) for name, v in node.value]
            if all(name.value != key for name, _ in items):  # the key was inherited through `<<`
                items.append((yaml.ScalarNode(_PLAIN, key), child))
        return type(node)(node.tag, items, flow_style=node.flow_style)

    def node_for(self, value: Any, old: Any) -> Any:
        import yaml

        if isinstance(value, str):
            return yaml.ScalarNode(_QUOTED, value, style='"')
        if isinstance(value, list):  # the new list keeps a tag such as !!python/tuple
            tag = old.tag if isinstance(old, yaml.SequenceNode) else _PLAIN
            return yaml.SequenceNode(tag, [self.node_for(v, None) for v in value], flow_style=True)
        if isinstance(value, Mapping):
            pairs = [(self.node_for(k, None), self.node_for(v, None)) for k, v in value.items()]
            return yaml.MappingNode(_PLAIN, pairs, flow_style=True)
        text = json.dumps(value)
        return yaml.ScalarNode(_PLAIN, _with_a_point(text) if isinstance(value, float) else text)


def _unresolved(kind: type, value: Any, implicit: Any) -> str:
    return _QUOTED if isinstance(implicit, tuple) and not implicit[0] else _PLAIN


def _with_a_point(number: str) -> str:
    """Add a decimal point to a float, since PyYAML reads `1e-05` as a string but not `1.0e-05`."""
    return number if "." in number else number.replace("e", ".0e")


_FORMATS = {".yaml": _Yaml(), ".yml": _Yaml(), ".json": _Json(), ".toml": _Toml()}
SUFFIXES = tuple(_FORMATS)


def with_params(
    name: str, content: bytes, params: Mapping[str, Any], optional: Collection[str] = ()
) -> bytes:
    """The `content` of the config file `name`, with each param set at its dotted key.

    `optional` params also reach the script as arguments. The file may therefore lack their keys,
    and a section with such a name is left unchanged.
    """
    form = _FORMATS[f".{name.rpartition('.')[2].lower()}"]
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf_16 else "utf-8-sig"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
        root = form.load(text)
    except UnicodeError:
        raise SettingError("command.config", f"{name} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SettingError("command.config", f"{name} cannot be read: {error}") from None
    for key, value in params.items():
        try:
            root = _with_value(form, root, key.split("."), value, key in optional)
        except KeyError as error:
            if key not in optional:
                raise SettingError(f"params.{key}", _no_such_key(name, key, *error.args)) from None
        except ValueError as error:
            raise SettingError(f"params.{key}", f"cannot be put in {name}: {error}") from None
    if root is None:
        return content
    return form.dump(root, text).encode("utf-16" if is_utf_16 else "utf-8")


def _with_value(form: _Json, node: Any, path: list[str], value: Any, is_optional: bool) -> Any:
    """Set `value` at `path` below `node`, and return the new node.

    A missing key raises `KeyError(remaining path, keys at that level, keys one level down)`.
    """
    children = form.children(node)
    if not path:
        stays = is_optional and children and not isinstance(value, list)
        return node if stays else form.node_for(value, node)
    for length in range(len(path), 0, -1):  # a key of the file may itself have dots
        if (key := ".".join(path[:length])) in children:
            child = _with_value(form, children[key], path[length:], value, is_optional)
            return form.with_child(node, key, child)
    below = [f"{key}.{inner}" for key, child in children.items() for inner in form.children(child)]
    raise KeyError(path, list(children), below)


def _no_such_key(name: str, key: str, rest: list[str], there: list[str], below: list[str]) -> str:
    import difflib

    above = key.removesuffix(sought := ".".join(rest))
    shown = ", ".join(there[:_SHOWN_KEYS]) + (", ..." if len(there) > _SHOWN_KEYS else "")
    where = f'"{above[:-1]}"' if above else "its top level"
    close = [each for each in below if each.endswith(f".{sought}")]
    close += difflib.get_close_matches(sought, [*there, *below], n=1)
    way = f'did you mean "{above}{close[0]}"?' if close else "correct the name, or add the key"
    return f'{name} has no key "{key}" ({where} has {shown or "no keys"}); {way}'
