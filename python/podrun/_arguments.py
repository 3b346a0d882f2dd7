"""A command line as PopRun's programs have it: named configs, and flags that take True or False."""

import argparse
import difflib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from podrun import _configs

_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return _TRUTHS[text.lower()]


class ArgumentParser(argparse.ArgumentParser):
    """An `argparse` parser in which `type=bool` takes True or False, in any case, or no value.

    Args:
        configs: A YAML file of named sets of options. It adds `--config NAME`, which a flag beats,
            and `--config-path FILE`. The result's `given` is the set of options that flags set.

    The other arguments are those of `argparse.ArgumentParser`.
    """

    def __init__(
        self, *args: Any, configs: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._has_configs = configs is not None
        self.register("type", bool, _truth)
        self.register("action", None, _Store)
        if configs is not None:
            self.add_argument("--config", metavar="NAME", help="a named set of options")
            self.add_argument(
                "--config-path", type=Path, default=configs, metavar="FILE", help="where those are"
            )

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        options, rest = super().parse_known_args(None if args is None else list(args), namespace)
        options.given = getattr(options, "given", set())
        if self._has_configs and options.config is not None:
            try:
                for entry in _configs.entries(Path(options.config_path), options.config):
                    self._apply(entry, options)
            except _configs.ConfigError as error:
                self.error(str(error))
        return options, rest

    def error(self, message: str) -> NoReturn:
        """Without the usage, which every instance would print, and which would bury the cause."""
        print(f"{self.prog}: error: {message}", file=sys.stderr, flush=True)
        sys.exit(2)

    def _apply(self, entry: _configs.Entry, options: argparse.Namespace) -> None:
        actions = {one.dest: one for one in self._actions if isinstance(one, _Store)}
        del actions["config"], actions["config_path"]
        if (action := actions.get(entry.key)) is None:
            near = difflib.get_close_matches(entry.key, actions, 1)
            fix = f"did you mean {near[0]}?" if near else "see --help"
            entry.refuse(f"{entry.key} is not an option; {fix}")
        takes_list = action.nargs in ("*", "+") or isinstance(action.nargs, int)
        if isinstance(entry.value, list) and not takes_list:
            entry.refuse(f"{entry.key} takes one value, and not a list")
        words = entry.value if isinstance(entry.value, list) else [entry.value]
        try:
            values = [self._get_value(action, word) for word in words if word is not None]
            for value in values:
                self._check_value(action, value)
        except argparse.ArgumentError as error:
            entry.refuse(f"{entry.key}: {error.message}")
        if entry.key not in options.given:
            default = (
                self._get_values(action, [action.default])
                if isinstance(action.default, str)
                else action.default
            )
            setattr(options, entry.key, values if takes_list else values[0] if values else default)


class _Store(argparse.Action):
    def __init__(self, option_strings: list[str], dest: str, **kwargs: Any) -> None:
        if kwargs.get("type") is bool:
            usual = {"nargs": "?", "const": True, "default": False, "metavar": "True|False"}
            kwargs = usual | kwargs
        super().__init__(option_strings, dest, **kwargs)

    def __call__(
        self, _: object, options: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        setattr(options, self.dest, value)
        options.given = getattr(options, "given", set()) | {self.dest}
