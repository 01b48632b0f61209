"""Reading a command's arguments and variables, and saying what is wrong with them."""

import logging
import os
import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from . import config_file, logs
from .help import show_help

log = logging.getLogger(__name__)

_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://([0-9.]+|\[[0-9a-fA-F:.]+\]):[0-9]+")


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        show_help(self, ctx)


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        show_help(self, ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _forget_service_links()
        try:
            rest = super().parse_args(ctx, list(args))
            if "config" in ctx.params and not ctx.resilient_parsing:
                ctx.obj = config_file.apply(ctx)
            return rest
        except Exception as error:
            if isinstance(error, typer.BadParameter):
                _blame_variable(error, ctx)
            # click's usage errors have this method. typer does not export their class.
            describe = getattr(error, "format_message", None)
            if describe and not ctx.resilient_parsing and self._wants_json(args):
                logs.configure("json", "router" if self.name == "serve" else str(self.name))
                log.critical(describe())
                raise typer.Exit(2) from None
            raise

    def _wants_json(self, args: list[str]) -> bool:
        lenient = self.make_context(None, args, resilient_parsing=True, ignore_unknown_options=True)
        return lenient.params.get("log_format") == "json"


def _forget_service_links() -> None:
    """For a Service named twinpool-bridge, Kubernetes sets TWINPOOL_BRIDGE_PORT=tcp://IP:PORT.

    Its other variables, such as NAME_SERVICE_HOST, end as none of our options does.
    """
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"TWINPOOL(_\w+)?_PORT", name) and _SERVICE_LINK.fullmatch(value):
            del os.environ[name]


def _blame_variable(error: typer.BadParameter, ctx: Any) -> None:
    source = error.param and ctx.get_parameter_source(error.param.name)
    if error.param and source and source.name == "ENVIRONMENT":
        error.param_hint = f"the variable {error.param.envvar}"
