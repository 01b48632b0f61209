"""Workers whose stages each hold some of the layers, on like or unlike devices."""

from collections.abc import Iterator
from dataclasses import replace

from ...bridge.messages.base import PoolName
from ...costs.model import StepLoad
from ...costs.stages import WANTED_KV_TOKENS, balanced
from ...engine.backends.base import steps_in_flight
from ..question import Question
from .catalogue import Device
from .machines import (
    FEW_CHIPS,
    MEMORY_SHARE,
    Machine,
    Stage,
    Timing,
    chip_link,
    divides,
    drafter_precision,
    few_chips,
    limits_on,
    precision_on,
    timing_of,
    token_kv_bytes,
    weight_bytes,
)


def like_pipelines(
    question: Question, device: Device, pool: PoolName, drafts: bool
) -> Iterator[Machine]:
    """For each width of stage: the shortest that fits, and the longest."""
    chips = few_chips(question, device)
    for width in (1 << power for power in range(chips.bit_length())):
        depths = range(2, chips // width + 1) if divides(question.model, device, width) else ()
        made = (pipeline_of(question, [device] * depth, width, pool, drafts) for depth in depths)
        fitting = list(filter(None, made))
        yield from fitting[:1] + fitting[1:][-1:]


def unlike_pipelines(question: Question, drafts: bool) -> Iterator[Machine]:
    """Of all the chips of the two quickest kinds of device, then of the three quickest, and on."""
    usable = [d for d in question.offer if few_chips(question, d) and precision_on(d, question)]
    usable.sort(key=lambda device: -device.bandwidth)
    for kinds in range(2, len(usable) + 1):
        chips = [device for device in usable[:kinds] for _ in range(question.offer[device])]
        chips.sort(key=lambda device: device.memory)  # The last stage also has the drafter.
        if len(chips) <= FEW_CHIPS and (made := pipeline_of(question, chips, 1, "prefill", drafts)):
            yield made


def pipeline_of(
    question: Question, devices: list[Device], width: int, pool: PoolName, drafts: bool
) -> Machine | None:
    """With a stage on `width` chips of each device. None if that cannot hold one request."""
    model, config, longest = question.model, question.model.config, question.traffic.longest
    precisions = [own for device in devices if (own := precision_on(device, question))]
    can_divide = config.is_native and len(devices) < len(config.stage_edges)
    if not can_divide or len(precisions) < len(devices):
        return None
    held, last = list(zip(devices, precisions, strict=True)), devices[-1]
    timings = [timing_of(model, device, width, own, question) for device, own in held]

    # Bytes on one chip of each stage: a layer's weights, its KV for a token, and other weights.
    table = config.vocab_size * config.hidden_size
    layer = (model.parameters - table * (2 - config.tied_head)) / config.layers
    sizes = [weight_bytes(model, device, own) / width for device, own in held]
    kv = [token_kv_bytes(model, longest, d, width, own) / width / config.layers for d, own in held]
    ends = [table * size * (n in (0, len(sizes) - 1)) for n, size in enumerate(sizes)]
    drafting, drafter_kv = None, [0.0] * len(devices)
    if drafter := question.drafter if drafts else None:
        own = drafter_precision(*held[-1])
        drafting = timing_of(drafter, last, 1, own, question)
        ends[-1] += weight_bytes(drafter, last, own) * drafter.parameters
        drafter_kv[-1] = token_kv_bytes(drafter, longest, last, 1, own)
    spare = [MEMORY_SHARE * device.memory - end for device, end in zip(devices, ends, strict=True)]

    def tokens(stage: int, layers: int) -> int:
        left = spare[stage] - layers * layer * sizes[stage]
        return int(left / (layers * kv[stage] + drafter_kv[stage]))

    seconds = [timing.seconds(StepLoad(1)) for timing in timings]
    for wanted in max(WANTED_KV_TOKENS, longest + 256), longest + 256:
        most = [
            int((spare[n] - wanted * drafter_kv[n]) / (layer * sizes[n] + wanted * kv[n]))
            for n in range(len(devices))
        ]
        if division := balanced([1] * config.layers, seconds, config.stage_edges, most):
            break
    else:
        return None
    counts = [*map(len, division)]

    stages: list[Stage] = []
    for n, ((device, own), count) in enumerate(zip(held, counts, strict=True)):
        hop, wire = _link(question, stages[-1].device, device) if stages else (0.0, 0.0)
        weights = ends[n] + count * layer * sizes[n]
        stages.append(Stage(device, own, count / config.layers, timings[n], hop, wire, weights))
    limits, chunk = limits_on(pool, on_gpu=all(device.back_end != "cpu" for device in devices))
    return Machine(
        *(last, width * len(stages), precisions[-1], "target", _through(stages), drafting),
        min(tokens(stage, count) for stage, count in enumerate(counts)),
        replace(limits, prompt_steps=steps_in_flight(len(stages))),
        chunk,
        stages=tuple(stages),
    )


def _link(question: Question, first: Device, second: Device) -> tuple[float, float]:
    """Seconds for a step, and for a float32 row. Only like cards are taken to share a machine."""
    hop, bandwidth = chip_link(first, question)
    if first is not second or first.back_end != "cuda":
        hop = question.link.round_trip / 2
        ports = [d.link_bandwidth for d in (first, second) if d.link_bandwidth]
        bandwidth = min([question.link.bandwidth, *ports])
    return hop, 4 * question.model.config.hidden_size / bandwidth


def _through(stages: list[Stage]) -> Timing:
    """Of one step through them all."""
    read = sum(s.share * s.timing.roofline.read for s in stages)
    row = sum(s.share * s.timing.roofline.row for s in stages)
    return Timing(
        replace(stages[-1].timing.roofline, read=read, row=row),
        sum(s.share * s.timing.fixed + s.hop for s in stages),
        sum(s.share * s.timing.wire + s.wire for s in stages),
    )
