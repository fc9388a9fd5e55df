"""The options as command-line flags."""

from __future__ import annotations

import argparse
import json
import re
from functools import partial
from pathlib import Path
from typing import Any, Collection, NoReturn, Sequence

from ipu_train.config.option import ABBREVIATIONS, Option, canonical_name
from ipu_train.config.recipes import Given, Overrides
from ipu_train.config.values import Choice, ListOf, boolean
from ipu_train.errors import UserError, suggestion
from ipu_train.training.settings import OPTIONS
from ipu_train.training.stored_options import HEEDED, check_heeded

_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, max_help_position=31, width=100)
_OWN_HELP = {
    "model-name": "FILE.py:FUNCTION again, for a model of your own that Keras cannot load alone.",
    "predict precision": "auto for this CPU's fastest arithmetic, in place of float32.",
}


class FlagParser(argparse.ArgumentParser):
    """Takes `_` for `-`, suggests the flag that was meant, and raises instead of exiting."""

    def __init__(self, command: str, usage: str, description: str, epilog: str) -> None:
        self._command = command
        self._flags: list[str] = []
        super().__init__(
            f"ipu-train {command}",
            usage,
            description,
            epilog,
            allow_abbrev=False,
            formatter_class=_FORMATTER,
        )

    @classmethod
    def for_stored_run(
        cls, command: str, operands: str, description: str, example: str
    ) -> FlagParser:
        """Makes a parser with RUN_DIR. Call `add_heeded_options` after adding other arguments."""
        usage = f"%(prog)s RUN_DIR {operands}[--OPTION VALUE ...]"
        parser = cls(command, usage=usage, description=description, epilog=f"example:\n  {example}")
        parser.add_argument("run", metavar="RUN_DIR", type=path, help="The directory of a run.")
        parser.add_argument(
            "--checkpoint",
            metavar="WHICH",
            help="best, last or a checkpoint's file, in place of the final model.",
        )
        return parser

    def add_argument(self, *names: str, **kwargs: Any) -> argparse.Action:
        self._flags += [name for name in names if name.startswith("--")]
        return super().add_argument(*names, **kwargs)

    def add_option(
        self,
        name: str,
        help: str,
        metavar: str | None = None,
        group: argparse._ArgumentGroup | None = None,
    ) -> None:
        self._flags.append(f"--{name}")
        arity = _arity(OPTIONS[name])
        arity["metavar"] = metavar or arity["metavar"]
        text = help if help == argparse.SUPPRESS else help.replace("%", "%%")
        (group or self).add_argument(
            f"--{name}", dest=name, default=argparse.SUPPRESS, help=text, **arity
        )

    def add_all_options(self) -> None:
        """Adds every option in its group, with its whole description."""
        groups: dict[str, argparse._ArgumentGroup] = {}
        for option in OPTIONS.values():
            if option.group not in groups:
                groups[option.group] = self.add_argument_group(option.group)
            self.add_option(option.name, describe(option), group=groups[option.group])

    def add_heeded_options(self) -> None:
        """Adds the options that this command heeds, without defaults, which are the run's own."""
        for name in HEEDED[self._command]:
            own = _OWN_HELP.get(name) or _OWN_HELP.get(f"{self._command} {name}")
            self.add_option(name, own or describe(OPTIONS[name], False))

    def add_alarm_flags(self) -> None:
        self.add_argument(
            "--positive",
            metavar="CLASS",
            help="A class or tag to name from a threshold on, which --false-alarm-rate sets.",
        )
        self.add_argument(
            "--false-alarm-rate",
            metavar="RATE",
            help="The share of the other images that may be taken for it, such as 0.02 or 2%%.",
        )

    def parse(self, argv: Sequence[str]) -> tuple[argparse.Namespace, Overrides]:
        """Parses a command line into the parser's own arguments and the options given."""
        words = [_respelled(word) for word in argv]
        if self._command in HEEDED:
            check_heeded(self._command, [x[2:].partition("=")[0] for x in words if x[:2] == "--"])
        arguments, unknown = self.parse_known_args(words)
        if unknown:
            word = unknown[0].partition("=")[0]
            kind = "option" if word.startswith("-") else "argument"
            hint = suggestion(word, self._flags) if kind == "option" else ""
            raise UserError(f"Unknown {kind} {word}.{hint or self._where_to_look()}")
        given = {
            name: Given(" ".join(raw) if isinstance(raw, list) else raw, f"--{name}")
            for name, raw in vars(arguments).items()
            if name in OPTIONS
        }
        return arguments, given

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.{self._where_to_look()}")

    def _where_to_look(self) -> str:
        flag = f"{self._command} --help" if self._command in (*HEEDED, "compare") else "--help-all"
        return f" ipu-train {flag} lists the options."


def describe(option: Option, with_default: bool = True) -> str:
    """Gives an option's help with any choices that it leaves out, its abbreviation and default."""
    parts = [option.help]
    named = set(re.findall(r"[\w-]+", option.help))
    if isinstance(option.parse, Choice) and not named.issuperset(option.parse.names):
        parts.append(f"One of {', '.join(option.parse.names)}.")
    parts += [f"Also --{short}." for short, name in ABBREVIATIONS.items() if name == option.name]
    is_unset = option.default is None or option.default is False or option.default == ()
    if with_default and not is_unset:
        default = option.default if isinstance(option.default, str) else json.dumps(option.default)
        parts.append(f"Default: {default}")
    return " ".join(parts)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("expected a path")
    return Path(text).expanduser()


def names_export(model: Path) -> bool:
    """Whether RUN_DIR is an exported file, and no directory."""
    return model.is_file() or (model.suffix.lower() == ".onnx" and not model.is_dir())


def refuse_for_export(arguments: argparse.Namespace, options: Collection[str] = ()) -> None:
    """Refuses these options, and the flags that need the run itself."""
    if arguments.positive or arguments.false_alarm_rate:
        raise UserError(
            "An exported file holds its threshold. Give --positive to ipu-train export."
        )
    flags = [name for name in ("checkpoint", "heatmaps") if getattr(arguments, name, None)]
    if refused := [*flags, *options]:
        raise UserError(
            f"--{refused[0]} applies to a run, and not to an exported file. Name RUN_DIR."
        )


def _arity(option: Option) -> dict[str, Any]:
    if option.parse is boolean:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if isinstance(option.parse, ListOf):
        return {"nargs": "*", "metavar": "ITEM"}
    return {"metavar": "VALUE"}


def _respelled(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{canonical_name(name)}{equals}{value}"
