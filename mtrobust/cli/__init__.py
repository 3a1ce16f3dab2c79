"""The command line. Heavy imports wait inside the commands, so that `--help` is quick."""

import functools
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence

import tyro

from mtrobust.cli import commands
from mtrobust.cli.config_file import with_config_file
from mtrobust.errors import exiting_on_error
lazy from mtrobust.settings import recording

__all__ = ["main", "run_recipe"]

_CONFIG_HELP = "--config FILE.yaml reads any of these settings from a file, and flags go on top."


def run_recipe(recipe: Callable[..., object]) -> None:
    """Call `recipe` with its arguments, and those of its dataclasses, read from flags and `--config`.

    Bad input is one line.
    """
    with exiting_on_error():
        arguments = with_config_file(recipe, sys.argv[1:])
        tyro.cli(_recorded(recipe), args=arguments, config=(tyro.conf.OmitArgPrefixes,))


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as the files that it reads are, whatever the locale
    with exiting_on_error():
        by_name = {name: getattr(commands, name) for name in commands.COMMANDS}
        if arguments and (name := arguments[0]) in by_name:
            arguments[1:] = with_config_file(by_name[name], arguments[1:])
            by_name[name] = _recorded(by_name[name])
        try:
            tyro.extras.subcommand_cli_from_dict(
                by_name,
                prog="mtrobust",
                description="Wasserstein-robust multi-task training.",
                args=arguments,
                config=(tyro.conf.OmitArgPrefixes,),
            )
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _recorded(command: Callable[..., object]) -> Callable[..., object]:
    """`command`, with `--config` in its help, and with its arguments known to any run that it starts."""

    @functools.wraps(command)
    def call(*positional: object, **named: object) -> object:
        with recording(**inspect.signature(command).bind(*positional, **named).arguments):
            return command(*positional, **named)

    summary, _, details = (inspect.getdoc(command) or "").partition("\n\n")
    call.__doc__ = f"{summary}\n{_CONFIG_HELP}\n\n{details}"
    return call
