"""The text of /metrics. With several models, each series has a `model` label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from ..models.base import ServedModel


@dataclass(frozen=True)
class _Labelled(Collector):
    models: Sequence[ServedModel]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for model in self.models:
            label = {"model": model.settings.served_name}
            for own in model.metrics.registry.collect():
                empty = Metric(own.name, own.documentation, own.type)
                samples = (each._replace(labels=each.labels | label) for each in own.samples)
                families.setdefault(own.name, empty).samples += samples
        return families.values()


def exposition(models: Sequence[ServedModel]) -> bytes:
    return generate_latest(_Labelled(models) if len(models) > 1 else models[0].metrics.registry)
