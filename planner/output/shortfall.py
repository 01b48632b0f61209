"""Says which limit the nearest plan misses, and by how much."""

from ..layout import lone_prefill
from ..question import Question
from ..simulation.prediction import Miss, Prediction
from .wording import counted, duration, duration_over, number

_MOSTLY = 0.8  # A prefill that is this much of the wait leaves no queue to speak of.


def shortfall_of(question: Question, plan: Prediction) -> str | None:
    if plan.meets_limits:
        return None
    load = load_in_words(question, plan)
    if plan.is_overloaded:
        return (
            f"No plan keeps up with {load}: the nearest serves {number(plan.rate)} a second, "
            "so its queue grows without end."
        )
    misses = ". It also misses ".join(_in_words(question, plan, miss) for miss in plan.missed)
    return f"No plan meets the limits for {load}. The nearest misses {misses}."


def load_in_words(question: Question, plan: Prediction) -> str:
    traffic = question.traffic
    if traffic.users:
        return counted(traffic.users, "user")
    return f"{counted(traffic.rate or plan.rate, 'request')} a second"


def _in_words(question: Question, plan: Prediction, miss: Miss) -> str:
    typical = duration_over(miss.typical, miss.allowed)
    said = f"the {miss.limit.upper()} limit of {duration(miss.allowed, 6)}: {miss.share:.0%} of "
    if miss.limit == "tbt":
        return f"{said}answers have a longer gap between tokens, typically {typical}"
    said += f"requests wait longer for a first token, typically {typical}"
    alone = lone_prefill(question, plan.layout).seconds
    if miss.allowed < alone < _MOSTLY * miss.typical:
        said += f" (with no queue, {duration_over(alone, miss.allowed)})"
    return said
