"""Setting params in a script's own YAML, JSON or TOML file, whose other values stay as they are."""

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
"""Stand for the tags of YAML nodes that have none written, so that none is resolved."""


class _Json:
    """A format: how to read and write it, and how to get and replace the parts of a value."""

    def load(self, text: str) -> Any:
        """Raises `ValueError` for bad syntax."""
        return json.loads(text)

    def dump(self, root: Any, original: str) -> str:
        text = json.dumps(root, indent=2, ensure_ascii=original.isascii())
        tokens = r'"(?:\\.|[^"\\])*"|([\d.]+e[+-]\d+)'  # some scripts read JSON with PyYAML
        return re.sub(tokens, lambda m: _with_a_point(m[1]) if m[1] else m[0], text) + "\n"

    def parts(self, node: Any) -> Mapping[str, Any]:
        if isinstance(node, list):
            return {str(index): item for index, item in enumerate(node)}
        return node if isinstance(node, Mapping) else {}

    def with_part(self, node: Any, key: str, part: Any) -> Any:
        node[int(key) if isinstance(node, list) else key] = part
        return node

    def node_for(self, value: Any, old: Any) -> Any:
        """Raises `ValueError` for a value that the format cannot hold."""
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
        for part in self.parts(value).values():
            self.node_for(part, None)
        return value


class _Yaml(_Json):
    """Edits the graph of nodes, in which each scalar keeps its text, its quotes and its tag.

    So `no`, `1e-3` and `!include` mean to the script's loader what they meant before. A node on
    the way to a param is copied, so that keys which share it through an anchor keep their values.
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

    def parts(self, node: Any) -> Mapping[str, Any]:
        if node is None or node.id != "mapping":
            return super().parts(node and node.value)
        own, merged = {}, dict[str, Any]()
        for key, part in node.value:
            if (key.tag, key.value) == (_PLAIN, "<<"):
                for base in reversed(part.value if part.id == "sequence" else [part]):
                    merged |= self.parts(base)
            elif key.id == "scalar":
                own[key.value] = part
        return merged | own

    def with_part(self, node: Any, key: str, part: Any) -> Any:
        import yaml

        if node.id == "sequence":
            items = [part if str(i) == key else item for i, item in enumerate(node.value)]
        else:  # a key that two mappings shared would be written as an alias
            items = [(copy.copy(name), part if name.value == key else v) for name, v in node.value]
            if all(name.value != key for name, _ in items):  # it came through `<<`
                items.append((yaml.ScalarNode(_PLAIN, key), part))
        return type(node)(node.tag, items, flow_style=node.flow_style)

    def node_for(self, value: Any, old: Any) -> Any:
        import yaml

        if isinstance(value, str):
            return yaml.ScalarNode(_QUOTED, value, style='"')
        if isinstance(value, list):  # it keeps a tag such as !!python/tuple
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
    """To YAML 1.1, and so to PyYAML, `1e-05` is text and `1.0e-05` a number."""
    return number if "." in number else number.replace("e", ".0e")


_FORMATS = {".yaml": _Yaml(), ".yml": _Yaml(), ".json": _Json(), ".toml": _Toml()}
SUFFIXES = tuple(_FORMATS)


def with_params(
    name: str, content: bytes, params: Mapping[str, Any], optional: Collection[str] = ()
) -> bytes:
    """The file `name` with each param at its dotted key.

    The script gets the `optional` ones another way too. So the file may lack them, or have a
    section of their name, which then stays.
    """
    form = _FORMATS[f".{name.rpartition('.')[2].lower()}"]
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf_16 else "utf-8-sig"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
        root = form.load(text)
    except UnicodeError:
        raise SettingError("command.config", f"{name} is not UTF-8 text; save it so") from None
    except (ValueError, RecursionError) as error:
        raise SettingError("command.config", f"{name} cannot be read: {error}") from None
    for key, value in params.items():
        try:
            root = _with_value(form, root, key.split("."), value, key in optional)
        except KeyError as error:
            if key not in optional:
                raise SettingError(f"params.{key}", _lack(name, key, *error.args)) from None
        except ValueError as error:
            raise SettingError(f"params.{key}", f"cannot be put in {name}: {error}") from None
    if root is None:
        return content
    return form.dump(root, text).encode("utf-16" if is_utf_16 else "utf-8")


def _with_value(form: _Json, node: Any, path: list[str], value: Any, is_optional: bool) -> Any:
    """Raises `KeyError` with the rest of the path, and the keys that are there in its place."""
    parts = form.parts(node)
    if not path:
        stays = is_optional and parts and not isinstance(value, list)
        return node if stays else form.node_for(value, node)
    for length in range(len(path), 0, -1):  # a key of the file may itself have dots
        if (key := ".".join(path[:length])) in parts:
            part = _with_value(form, parts[key], path[length:], value, is_optional)
            return form.with_part(node, key, part)
    below = [f"{key}.{inner}" for key, part in parts.items() for inner in form.parts(part)]
    raise KeyError(path, list(parts), below)


def _lack(name: str, key: str, rest: list[str], there: list[str], below: list[str]) -> str:
    import difflib

    above = key.removesuffix(sought := ".".join(rest))
    shown = ", ".join(there[:_SHOWN_KEYS]) + (", ..." if len(there) > _SHOWN_KEYS else "")
    where = f'"{above[:-1]}"' if above else "its top level"
    close = [each for each in below if each.endswith(f".{sought}")]
    close += difflib.get_close_matches(sought, [*there, *below], n=1)
    way = f'did you mean "{above}{close[0]}"?' if close else "correct the name, or add the key"
    return f'{name} has no key "{key}" ({where} has {shown or "no keys"}); {way}'
