"""--config: any option of `serve` or `router`, and a table for each of several models.

A flag beats a variable, which beats a model's table, which beats the rest of the file.
"""

import tomllib
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from ..checkpoint.pooling.spec import PoolingTask
from .options import DEFAULT_MODEL

Values = dict[str, Any]  # By the name of a command's parameter.

_TASKS: dict[str, PoolingTask | None] = {"generate": None, "embed": "embed", "rerank": "rerank"}
_OF_THE_SERVER = {
    *("host", "port", "api_key", "cors_origins", "trace", "quiet", "log_format", "no_lend"),
    *("bridge", "bridge_port", "bridge_secret", "bridge_secret_file", "drain_time", "require_gpu"),
    *("embedding_model", "rerank_model"),
}
_OF_A_POOLED_MODEL = {"model", "served_model_name", "precision", "max_context"}
_OF_A_POOLED_MODEL |= {"prefill_device", "prefill_memory", "prefill_workers"}
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class ModelEntry:
    values: Values
    aliases: list[str] = field(default_factory=list)
    task: PoolingTask | None = None

    @property
    def names(self) -> list[str]:
        return [self.values.get("served_model_name") or self.values["model"], *self.aliases]


def apply(ctx: Any) -> list[ModelEntry]:
    """Gives a parsed command the file's values. Returns the models that it is to serve."""
    file, named = _File(ctx), ctx.params["model"]
    ctx.params |= file.unless_given(file.values)
    entries = [file.entry(number, table) for number, table in enumerate(file.tables, 1)]
    if named and entries:
        entries = [each for each in entries if named in (each.values["model"], *each.names)]
    if not entries:
        entries = [ModelEntry(ctx.params | {"model": ctx.params["model"] or DEFAULT_MODEL})]
    tasks: dict[str, PoolingTask] = {"embedding_model": "embed", "rerank_model": "rerank"}
    for option, task in tasks.items():
        if model := ctx.params[option]:
            entries.append(ModelEntry(_pooled(ctx, {"model": model}), task=task))
    names = [name for entry in entries for name in entry.names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise typer.BadParameter(f"two models are named {twice!r}; give one a served-model-name")
    return entries


def _pooled(ctx: Any, own: Values) -> Values:
    """Other options are meant for the models that generate, and so are other precisions."""
    values = {"precision": "auto", "prefill_device": "cpu"} | own
    is_given = ctx.get_parameter_source("precision").name != "DEFAULT"
    if ctx.params["precision"] == "float32" and (is_given or "precision" not in own):
        values["precision"] = "float32"
    return values


class _File:
    def __init__(self, ctx: Any) -> None:
        self._ctx, self._name = ctx, ctx.params["config"]
        self._options = {each.name: each for each in ctx.command.params if each.name != "config"}
        content = self._read() if self._name else {}
        self.tables = content.pop("models", [])
        if not (isinstance(self.tables, list) and all(isinstance(x, dict) for x in self.tables)):
            raise self._fault("models", "write a [[models]] table for each")
        if self.tables and "model" in content:
            raise self._fault("model", "beside other models, it belongs in a [[models]] table")
        self.values = self._parsed(content, "")

    def unless_given(self, values: Values) -> Values:
        source = self._ctx.get_parameter_source
        return {name: value for name, value in values.items() if source(name).name == "DEFAULT"}

    def entry(self, number: int, table: Values) -> ModelEntry:
        where = f" of model {number}"
        aliases, task = table.pop("aliases", []), table.pop("task", "generate")
        aliases = aliases if isinstance(aliases, list) else [aliases]
        if not all(each and isinstance(each, str) for each in aliases):
            raise self._fault(f"aliases{where}", "give a list of names")
        if not (isinstance(task, str) and task in _TASKS):
            raise self._fault(f"task{where}", f"give one of {', '.join(_TASKS)}")
        own = self._parsed(table, where)
        if not own.get("model"):
            raise self._fault(f"model{where}", "it is missing")
        for name in own:
            key = name.replace("_", "-") + where
            if name in _OF_THE_SERVER:
                raise self._fault(key, "it is the whole server's, so put it above the first table")
            if _TASKS[task] and name not in _OF_A_POOLED_MODEL:
                raise self._fault(key, "it is only for a model that generates")
        if _TASKS[task]:
            return ModelEntry(_pooled(self._ctx, own), aliases, _TASKS[task])
        return ModelEntry(
            self._ctx.params | self.unless_given(own) | {"model": own["model"]}, aliases
        )

    def _read(self) -> Values:
        from ..checkpoint.config import read_text

        try:
            if (path := Path(self._name).expanduser()).stat().st_size > _MOST_BYTES:
                raise ValueError(f"it has over {_MOST_BYTES >> 20} MiB")
            return tomllib.loads(read_text(path))
        except (OSError, ValueError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or error
            raise typer.BadParameter(f"{cause}", param_hint=self._name) from None

    def _parsed(self, table: Values, where: str) -> Values:
        """Each value is read as its flag's would be."""
        values: Values = {}
        for key, value in table.items():
            if not (option := self._options.get(name := key.replace("-", "_"))):
                known = [each.replace("_", "-") for each in (*self._options, "models", "aliases")]
                hint = "".join(f"; did you mean {x}?" for x in get_close_matches(key, known, 1))
                raise self._fault(key + where, f"there is no such option{hint}")
            items = value if isinstance(value, list) else [value]
            if name in values or not all(isinstance(each, str | int | float) for each in items):
                raise self._fault(key + where, "give it once, as text, a number or a list of those")
            try:
                values[name] = option.process_value(self._ctx, ",".join(map(str, items)))
            except typer.BadParameter as error:
                raise self._fault(key + where, error.message) from None
        return values

    def _fault(self, key: str, complaint: str) -> typer.BadParameter:
        return typer.BadParameter(complaint, param_hint=f"{key[:200]} in {self._name}")
