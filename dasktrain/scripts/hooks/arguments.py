"""Patching argument parsers, so that a script parses its boolean params as the trial sets them.

No one spelling turns an option off in every parser. Each parser that the script runs therefore gets
these params (the *switches*) in its own spelling, and the parsed values are checked. The script
exits at once if they are wrong.
"""

from __future__ import annotations

import os
import sys

from ...isolation.patches.patching import when_imported, wrap
from . import handover as notes
from .handover import Handover
from .switches import UNSET, Option, place_of, setting_for, snake_case

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


def install() -> None:
    if not os.path.exists(file := os.environ.get(notes.VARIABLE, "")):
        return
    import json

    with open(file) as opened:
        handover = _ParserHandover(json.load(opened))
    if handover.config:
        _watch_config(handover, handover.config)
    if handover.wandb is not None:
        when_imported("wandb", handover.patch_wandb)
    when_imported("argparse", handover.patch_argparse)
    if handover.switches:
        when_imported("optparse", handover.patch_optparse)
        when_imported("click.core", handover.patch_click)
        when_imported("typer._click.core", handover.patch_click)
        when_imported("absl.flags", handover.patch_absl)
        when_imported("tyro", handover.patch_tyro)
        when_imported("fire", handover.patch_fire)
        when_imported("jsonargparse", handover.patch_jsonargparse)


def _watch_config(handover: Handover, config: str) -> None:
    """Note when the config file is opened, or a program is started that may open it."""
    name = os.path.basename(config)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], (str, bytes, os.PathLike)):
            path = os.fsdecode(arguments[0])
            if os.path.basename(os.path.realpath(path) if os.path.islink(path) else path) != name:
                return
            if os.path.exists(path) and os.path.exists(config) and os.path.samefile(path, config):
                handover.note(notes.FACT, notes.READ_CONFIG)
        elif event in _STARTS_A_PROGRAM:
            handover.note(notes.FACT, notes.READ_CONFIG)

    if handover.is_the_command:
        handover.note(notes.FACT, notes.BEGAN)
    sys.addaudithook(audit)


class _ParserHandover(Handover):
    """A `Handover` with a patch for each parser library."""

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Wrap a parser's function, except in a launcher, whose options are not the script's."""

        def in_the_script(original: Any, *args: Any, **keywords: Any) -> Any:
            if not self.is_the_script():
                return original(*args, **keywords)
            return wrapper(original, *args, **keywords)

        wrap(owner, name, in_the_script)

    def _parse(
        self,
        options: list[Option],
        words: list[str],
        parse: Callable[[list[str]], Any],
        read: Callable[[Any, str], Any],
    ) -> Any:
        """Parse with each switch respelled for this parser. `read` gets a value from the result."""
        settings, words = {}, list(words)
        self.note(notes.FACT, notes.PARSED)
        for name, wanted in self.switches.items():
            place = place_of(words, name, wanted)
            if place is None and name not in self.omitted:
                continue  # an earlier parser has consumed the switch
            place = place or slice(0, 0)
            if setting := setting_for(options, name, wanted, words[place]):
                words[place] = setting.words
                settings[name] = setting
        result = parse(words)
        for name, setting in settings.items():
            if not setting.holds(parsed := read(result, setting.dest)):
                self.refuse(
                    f"params.{name} is {str(self.switches[name]).lower()}, but the script has "
                    f"parsed {setting.dest}={parsed!r}, and no option of it changes that. Change "
                    "what sets it (a default, a config file or a word of command.run), or give the "
                    "param the value that the script expects"
                )
            self.note(notes.TAKEN, name)
        return result

    def patch_argparse(self, argparse: Any) -> None:
        def parse_known(original: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
            words = sys.argv[1:] if args is None else list(args)
            self._set_wandb_defaults(parser)
            withheld = self._abbreviations(parser, words)
            parsed, rest = self._parse(
                list(_argparse_options(parser, argparse)),
                [word for at, word in enumerate(words) if at not in withheld],
                lambda words: original(parser, words, namespace),
                lambda result, dest: getattr(result[0], dest, None),
            )
            return parsed, [*rest, *(words[at] for at in withheld)]

        def parse_all(original: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
            words = sys.argv[1:] if args is None else list(args)
            for name, option in self._abbreviations(parser, words).values():
                self.refuse(notes.abbreviation(name, option))
            parsed = original(parser, None if args is None else words, namespace)
            # no later parser can take the remaining switches
            if args is None and self.is_the_command:
                for name in self.unmentioned:
                    if (notes.TAKEN, name) not in self._noted:
                        self.refuse(notes.unknown_switch(name))
            return parsed

        self._wrap(argparse.ArgumentParser, "parse_known_args", parse_known)
        self._wrap(argparse.ArgumentParser, "parse_known_intermixed_args", parse_known)
        self._wrap(argparse.ArgumentParser, "parse_args", parse_all)

    def _abbreviations(self, parser: Any, words: list[str]) -> dict[int, tuple[str, str]]:
        """The positions of arguments that argparse would take as abbreviations of other options."""
        known, found = set(_option_words(parser)), {}
        last = None
        for at, word in enumerate(words):
            option = word.partition("=")[0]
            name = option[2:]
            if not option.startswith("--"):
                if last and "=" not in words[at - 1]:  # an item of a list
                    found[at] = last
                continue
            last = None
            if name not in self.options:
                continue
            longer = sorted(o for o in parser._option_string_actions if o.startswith(option))
            is_dest = name in self.switches and any(a.dest == name for a in parser._actions)
            if option in known:
                self.note(notes.TAKEN, name)
            elif longer and parser.allow_abbrev and not is_dest:
                found[at] = name, longer[0]
                last = None if "=" in word or name in self.switches else found[at]
                self.note(notes.ABBREVIATED, f"{name} {longer[0]}")
        return found

    def _set_wandb_defaults(self, parser: Any) -> None:
        """Set the W&B params as argparse defaults, as scripts often read `args`, not the config."""
        for name, value in (self.wandb or {}).items():
            for action in parser._actions:
                if action.option_strings and action.dest == snake_case(name):
                    action.default, action.required = value, False
                    self.note(notes.TAKEN, name)

    def patch_optparse(self, optparse: Any) -> None:
        import functools

        def options_of(parser: Any) -> Iterator[Option]:
            for word, each in parser._long_opt.items():
                default = parser.defaults.get(each.dest)
                if each.dest and each.takes_value():
                    convert = functools.partial(each.check_value, word)
                    yield Option(word, each.dest, default, convert=convert)
                elif each.dest:
                    const = (
                        each.const if each.action == "store_const" else "false" not in each.action
                    )
                    yield Option(word, each.dest, const=const)

        def parse(original: Any, parser: Any, args: Any = None, values: Any = None) -> Any:
            return self._parse(
                list(options_of(parser)),
                sys.argv[1:] if args is None else args,
                lambda words: original(parser, words, values),
                lambda result, dest: getattr(result[0], dest, None),
            )

        self._wrap(optparse.OptionParser, "parse_args", parse)

    def patch_click(self, core: Any) -> None:
        def parse(original: Any, command: Any, ctx: Any, args: list[str]) -> Any:
            return self._parse(
                list(_click_options(command.params, ctx)),
                args,
                lambda words: original(command, ctx, words),
                lambda _, dest: ctx.params.get(dest),
            )

        self._wrap(core.Command, "parse_args", parse)

    def patch_absl(self, absl: Any) -> None:
        def parse(original: Any, flags: Any, argv: Any, *more: Any, **keywords: Any) -> Any:
            options = [
                Option(f"--{prefix}{name}", name, const=not prefix)
                for name in flags
                if flags[name].boolean
                for prefix in ("", "no")
            ]
            return self._parse(
                options,
                argv[1:],
                lambda words: original(flags, [*argv[:1], *words], *more, **keywords),
                lambda _, dest: flags[dest].value,
            )

        self._wrap(absl.FlagValues, "__call__", parse)

    # The libraries below do not expose their options before parsing. But each has one way to say
    # false, and fails on an unknown argument.

    def _spelled(self, words: Iterable[str], spell: Callable[[str, bool], str]) -> list[str]:
        spelled = list(words)
        for name, wanted in self.switches.items():
            place = place_of(spelled, name, wanted)
            if place is None and name in self.omitted:
                end = spelled.index("--") if "--" in spelled else len(spelled)
                place = slice(end, end)
            if place is not None:
                spelled[place] = [spell(name, wanted)]
                self.note(notes.TAKEN, name)
        return spelled

    def patch_tyro(self, tyro: Any) -> None:
        def cli(original: Any, *args: Any, **keywords: Any) -> Any:
            words = sys.argv[1:] if keywords.get("args") is None else list(keywords["args"])
            added = {}
            for name in self.omitted:
                above, dot, last = name.rpartition(".")
                added[f"--{above}{dot}no-{last}"] = name
            keywords["args"] = [*words, *added]
            # `tyro.cli` may itself call the function that trains
            if not keywords.get("return_unknown_args"):
                for name in added.values():
                    self.note(notes.TAKEN, name)
                return original(*args, **keywords)
            self.note(notes.FACT, notes.PARSED)
            parsed, rest = original(*args, **keywords)
            for word in added.keys() - set(rest):
                self.note(notes.TAKEN, added[word])
            return parsed, [word for word in rest if word not in added]

        self._wrap(tyro, "cli", cli)

    def patch_fire(self, fire: Any) -> None:
        def run(
            original: Any, component: Any = None, command: Any = None, *a: Any, **k: Any
        ) -> Any:
            if component is None:  # Fire would look in its caller's frame, which is now this one
                caller = sys._getframe(3)
                component = {**caller.f_globals, **caller.f_locals}
            if not isinstance(command, str):
                words = sys.argv[1:] if command is None else command
                command = self._spelled(words, lambda name, wanted: f"--{name}={wanted}")
            self.note(notes.FACT, notes.PARSED)
            return original(component, command, *a, **k)

        self._wrap(fire, "Fire", run)

    def patch_jsonargparse(self, library: Any) -> None:
        """Patch the parser of Lightning's CLI, but not its inner calls for nested settings."""

        def parse(original: Any, parser: Any, args: Any = None, *more: Any, **keywords: Any) -> Any:
            if args is None or (args and args == sys.argv[1:]):
                flags = {w for w, a in parser._option_string_actions.items() if a.nargs == 0}

                def spell(name: str, wanted: bool) -> str:
                    if f"--{name}" in flags and (wanted or not parser.get_default(name)):
                        return f"--{name}" if wanted else ""
                    return f"--{name}={str(wanted).lower()}"

                args = [word for word in self._spelled(sys.argv[1:], spell) if word]
            return original(parser, args, *more, **keywords)

        self._wrap(library.ArgumentParser, "parse_args", parse)


def _option_words(parser: Any) -> Iterator[str]:
    """The option strings of an argparse parser and of its subparsers."""
    for action in parser._actions:
        yield from action.option_strings
        for subparser in getattr(action, "_name_parser_map", {}).values():
            yield from _option_words(subparser)


def _argparse_options(parser: Any, argparse: Any) -> Iterator[Option]:
    def converter(action: Any) -> Callable[[str], Any]:
        def convert(text: str) -> Any:
            if action.nargs not in (None, "?") or isinstance(action.type, argparse.FileType):
                raise ValueError(text)
            value = parser._get_value(action, text)
            parser._check_value(action, value)
            return value

        return convert

    for word, action in parser._option_string_actions.items():
        if action.nargs != 0:
            is_unset = action.required or action.default is argparse.SUPPRESS
            default, is_optional = UNSET if is_unset else action.default, action.nargs in ("?", "*")
            convert = converter(action)
            yield Option(word, action.dest, default, convert=convert, may_be_bare=is_optional)
        elif action.const is not None:
            yield Option(word, action.dest, const=action.const)
        else:  # such as BooleanOptionalAction, which has `--x` and `--no-x`
            names = {snake_case(each) for each in action.option_strings}
            is_off = any(snake_case(word) in (f"no_{name}", f"no{name}") for name in names)
            yield Option(word, action.dest, const=not is_off)


def _click_options(params: Iterable[Any], ctx: Any) -> Iterator[Option]:
    def converter(param: Any) -> Callable[[str], Any]:
        return lambda text: param.type.convert(text, param, ctx)

    for param in (each for each in params if each.param_type_name == "option"):
        for word in (*param.opts, *param.secondary_opts):
            if param.secondary_opts or param.count:
                yield Option(word, param.name, const=word in param.opts)
            elif param.is_flag:
                yield Option(word, param.name, const=getattr(param, "flag_value", True))
            else:
                default = UNSET if param.required else param.default
                yield Option(word, param.name, default, convert=converter(param))
