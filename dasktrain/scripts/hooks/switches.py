"""Finding the arguments that set a boolean option, for a parser of any library."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SPELLINGS = (
    *(("false", "true"), ("False", "True"), ("FALSE", "TRUE"), ("0", "1")),
    *(("no", "yes"), ("No", "Yes"), ("n", "y"), ("off", "on")),
)
_MEANINGS = {text: bool(on) for pair in _SPELLINGS for on, text in enumerate(pair)}
_MEANINGS.update({"none": False, "None": False})
_NEGATIONS = ("no_", "disable_", "without_")
UNSET: Any = object()
"""The default of an option that is required, or is missing from the result unless given."""


class Option:
    """A parser's option string. A flag stores `const`; other options `convert` their value."""

    def __init__(
        self,
        word: str,
        dest: str,
        default: Any = None,
        *,
        const: Any = None,
        convert: Callable[[str], Any] | None = None,
        may_be_bare: bool = False,
    ) -> None:
        self.word, self.dest, self.default = word, dest, default
        self.const, self.convert, self.may_be_bare = const, convert, may_be_bare
        self.name = snake_case(word)


class Setting:
    """The arguments to pass for a boolean param, and a test of the value parsed into `dest`."""

    def __init__(self, words: list[str], dest: str, holds: Callable[[Any], bool]) -> None:
        self.words, self.dest, self.holds = words, dest, holds


def snake_case(word: str) -> str:
    return word.lstrip("-").replace("-", "_")


def place_of(words: list[str], name: str, wanted: bool) -> slice | None:
    """The position of a boolean param's arguments: `--name`, `--name=true` or `--name true`."""
    text = str(wanted).lower()
    for at, word in enumerate(words):
        option, equals, value = word.partition("=")
        if option == f"--{name}":
            if not equals and [each.lower() for each in words[at + 1 : at + 2]] == [text]:
                return slice(at, at + 2)
            if value.lower() == text if equals else wanted:
                return slice(at, at + 1)
    return None


def setting_for(options: list[Option], name: str, wanted: bool, given: list[str]) -> Setting | None:
    """The arguments that set the boolean option `name` to `wanted`, replacing those in `given`.

    `None` if the parser has no such option.
    """
    name = snake_case(name)
    flags = [option for option in options if isinstance(option.const, bool)]
    if own := next((option for option in options if option.name == name), None):
        if own.convert:
            return _by_value(own, wanted, given)
        if not isinstance(own.const, bool):
            words = [own.word] if wanted else []
            return Setting(words, own.dest, lambda parsed: wanted or parsed != own.const)
        # With store_false, `--shuffle` turns `shuffle` off, whereas `--no-cuda` means what it says.
        is_inverted = own.dest == name and not name.startswith(_NEGATIONS)
        return _by_flag(flags, own.dest, (is_inverted or own.const) == wanted)
    if any(flag.dest == name for flag in flags):
        return _by_flag(flags, name, wanted)
    negated = {prefix + name for prefix in (*_NEGATIONS, "no")}
    if opposite := next((flag for flag in flags if flag.name in negated), None):
        return _by_flag(flags, opposite.dest, opposite.const != wanted)
    return None


def _by_flag(flags: list[Option], dest: str, goal: bool) -> Setting:
    flag = next((flag for flag in flags if flag.dest == dest and flag.const is goal), None)
    words = [flag.word] if flag else []
    return Setting(words, dest, lambda parsed: parsed is None or bool(parsed) == goal)


def _by_value(option: Option, wanted: bool, given: list[str]) -> Setting:
    default = option.default

    def meaning(value: Any) -> bool:
        """Whether the script takes `value` as true. With a bool default, "false" is truthy."""
        is_spelled = isinstance(value, str) and not isinstance(default, bool)
        return _MEANINGS.get(value, bool(value)) if is_spelled else bool(value)

    if option.may_be_bare and given == [option.word]:
        return Setting(given, option.dest, lambda parsed: True)
    is_on = default in (True, 1) or (isinstance(default, str) and _MEANINGS.get(default, False))
    takes_other_types = bool(given) or default is UNSET or is_on
    texts = [pair[wanted] for pair in _SPELLINGS if default in pair]
    texts += [word.rpartition("=")[2] for word in given[-1:] if word != option.word]
    words = given
    for text in (*texts, *(pair[wanted] for pair in _SPELLINGS), ""):  # "" is false to type=bool
        try:
            value = option.convert(text) if option.convert else text
        except (Exception, SystemExit):
            continue
        is_fit = isinstance(value, bool) or (takes_other_types and isinstance(value, (int, str)))
        if is_fit and meaning(value) == wanted:
            words = [f"{option.word}={text}"]
            break
    return Setting(words, option.dest, lambda parsed: meaning(parsed) == wanted)
