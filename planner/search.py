"""From a question to its answer: screen every layout, then simulate the best of each path."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import inf, prod
from typing import Any

from .errors import PlanError
from .hardware.machines import FEW_CHIPS, MEMORY_SHARE, few_chips, precision_on, weight_bytes
from .layout import Route
from .output.bottleneck import bottleneck
from .output.shortfall import shortfall_of
from .output.wording import duration_over, number
from .question import Question
from .screen import Candidate, Screen, frontier
from .simulation.prediction import ENOUGH, Prediction, predict

Track = Callable[..., Iterable[Any]]  # Shows progress through a list, under a `description`.

_TRIES = 4  # Simulations of a candidate, each with less load on a worker than the last.
_EASING = 0.75
_WORTH_TRYING = 2.0  # Closed forms that miss a limit by less than this may be wrong.
_MARGIN = 0.85  # A simulation seldom gives a candidate more than this of its screened score.
_MOST_CHIPS = 1 << 14


@dataclass(frozen=True)
class SearchResult:
    question: Question  # As it was asked, but with more chips if the model needs them.
    plans: list[Prediction]  # One for each path; the best first.
    frontiers: dict[Route, list[Candidate]]
    shortfall: str | None = None  # What cannot be met.
    notes: list[str] = field(default_factory=list)


def answer(question: Question, track: Track) -> SearchResult:
    unrated = [device.name for device in question.offer if not precision_on(device, question)]
    lack = f"The catalogue gives no arithmetic for {question.precision} on {', '.join(unrated[:8])}"
    if len(unrated) == len(question.offer):
        raise PlanError(f"{lack}; fill that in, or choose another --precision")
    if question.traffic.output == 1:  # There are no gaps.
        question = replace(question, tbt_limit=max(10.0, question.tbt_limit))
    found = _answer(question, track)
    left_out = [f"{lack}, so the plans leave that out."] * bool(unrated)
    return replace(found, notes=[*found.notes, *left_out])


def _answer(question: Question, track: Track) -> SearchResult:
    screen, by_path = Screen(question), defaultdict[Route, list[Candidate]](list)
    merits = {
        each: screen.merits(each)
        for each in track(list(question.offer), description="Rating devices")
    }
    pairs = list(product(screen.shortlist(merits), repeat=2))
    for pair in track(pairs, description="Screening layouts"):
        for candidate in filter(None, map(screen.sized, screen.ratings(*pair))):
            by_path[candidate.layout.path].append(candidate)
    for candidate in filter(None, map(screen.sized, screen.unlike_ratings())):
        by_path[candidate.layout.path].append(candidate)
    if not by_path:
        return _with_more_chips(question, track)

    finalists = [
        each for candidates in by_path.values() for each in _finalists(question, candidates)
    ]
    plans = _best_of_each_path(question, screen, finalists, [], track)
    frontiers: dict[Route, list[Candidate]] = {
        path: frontier(candidates) for path, candidates in by_path.items()
    }
    falls_short = not (plans and plans[0].meets_limits)
    if falls_short and question.traffic.is_given:
        plans = _best_of_each_path(question, screen, _nearest(by_path), plans, track)
    elif falls_short:
        found = _answer(replace(question, traffic=replace(question.traffic, users=1)), track)
        note = "No load was given, and busy workers miss the limits, so these plans are for 1 user."
        return replace(found, frontiers=frontiers, notes=[note, *found.notes])
    notes = _forgone(question, plans[0], by_path[plans[0].layout.path])
    return SearchResult(question, plans, frontiers, shortfall_of(question, plans[0]), notes)


def _forgone(question: Question, plan: Prediction, rivals: list[Candidate]) -> list[str]:
    """Drafts that the TBT limit rules out, and that a lone user might well prefer."""
    if question.traffic.users != 1 or plan.layout.draft:
        return []
    alike = [each.rating for each in rivals if each.layout.uses("chip") == plan.layout.uses("chip")]
    best = max(alike, key=lambda rating: rating.speed, default=None)
    if not best or not best.layout.draft or best.gap <= question.tbt_limit:
        return []
    return [
        f"With drafts the user would get about {number(best.speed)} tokens/s, in bursts "
        f"{duration_over(best.gap, question.tbt_limit)} apart; raise --tbt-limit to allow that."
    ]


def _best_of_each_path(
    question: Question,
    screen: Screen,
    candidates: list[Candidate],
    known: list[Prediction],
    track: Track,
) -> list[Prediction]:
    """The best first."""
    best = {plan.layout.path: plan for plan in known}
    for candidate in track(candidates, description="Simulating"):
        rival = best.get(candidate.layout.path)
        if rival and rival.meets_limits and _score(question, rival) > _MARGIN * candidate.score:
            continue
        plan = _simulated(question, screen, candidate)
        best[candidate.layout.path] = min(rival or plan, plan, key=partial(_order, question))
    return sorted(best.values(), key=partial(_order, question))


def _score(question: Question, plan: Prediction) -> float:
    return plan.goodput / (plan.layout.uses(question.unit) or inf)


def _order(question: Question, plan: Prediction) -> tuple[float, ...]:
    """The best is the least. For given traffic, that is the smallest that serves it."""
    size = plan.layout.uses(question.unit) or inf
    merit = -size if question.traffic.is_given else _score(question, plan)
    factors = [miss.typical / miss.allowed for miss in plan.missed]
    if plan.is_overloaded:  # Its TTFT says only how long the simulation ran.
        return 0.0, inf, -plan.rate
    distance = len(factors), round(prod(factors), 1)
    return -min(ENOUGH, plan.within_limits), *distance, -merit, -(plan.speed or 0)


def _finalists(question: Question, candidates: list[Candidate]) -> list[Candidate]:
    """The best, and the best of those with more room under their limits."""

    def best(slack: float) -> Candidate | None:
        fit = [each for each in candidates if each.miss <= 1 and each.slack <= slack]
        return max(fit, key=lambda each: (merit(each), each.rating.speed), default=None)

    def merit(each: Candidate) -> float:
        size = each.layout.uses(question.unit) or inf
        return round(-size if question.traffic.is_given else each.score, 6)

    first = best(1.0)
    second = first and best(0.8 * first.slack)
    return [each for each in (first, second) if each]


def _nearest(by_path: dict[Route, list[Candidate]]) -> list[Candidate]:
    """Each path's nearest miss, unless it is far behind another's or was a finalist."""
    nearest = [
        min(candidates, key=lambda each: (round(each.miss, 2), -each.score))
        for candidates in by_path.values()
    ]
    least = min(each.miss for each in nearest)
    return [each for each in nearest if 1 < each.miss < _WORTH_TRYING * least]


def _simulated(question: Question, screen: Screen, candidate: Candidate) -> Prediction:
    """If it misses the limits, it is tried with other steps, less traffic or more workers."""
    traffic, rating = question.traffic, candidate.rating
    rate, layout, tried = traffic.rate or candidate.rate, candidate.layout, list[Prediction]()
    for turn in range(1, _TRIES + 1):
        at_once = traffic.users or rate * (rating.ttft + traffic.output / rating.speed)
        tried.append(predict(question, layout, rate, at_once, candidate.rate))
        last = tried[-1]
        if last.meets_limits or last.is_overloaded:
            break
        if candidate.slack > _WORTH_TRYING:  # One limit is out of reach. The other may not be.
            if len(last.missed) < 2 or rating.gap < question.tbt_limit or not layout.tbt_target:
                break
            layout = replace(layout, tbt_target=layout.tbt_target / _EASING**2)
            continue
        stalls = not layout.moves_kv and (last.tbt_p99 or 0) > question.tbt_limit
        larger = screen.sized(rating, _EASING ** (-2 * turn))
        if stalls and turn % 2 and layout.tbt_target:
            layout = replace(layout, tbt_target=_EASING * layout.tbt_target)
        elif not traffic.is_given:
            rate *= _EASING
        elif larger and larger.layout.pools != layout.pools:
            layout = replace(larger.layout, tbt_target=layout.tbt_target)
        else:
            break
    best = max(tried, key=lambda each: (each.within_limits, -len(each.missed)))
    return replace(best, bottleneck=bottleneck(question, rating, best))


def _with_more_chips(question: Question, track: Track) -> SearchResult:
    model, offer = question.model, question.offer
    roomiest = max(offer, key=lambda device: device.memory * offer[device])
    precision = precision_on(roomiest, question) or question.precision
    kv_bytes = model.token_bytes(longest := question.traffic.longest) * longest
    needed = weight_bytes(model, roomiest, precision) * model.parameters + kv_bytes
    reason = (
        f"{model.name} fits nowhere: with one request it takes {needed / 1e9:,.1f} GB in "
        f"{precision}, and {question.offer[roomiest]} x {roomiest.name} can hold "
        f"{MEMORY_SHARE * roomiest.memory * question.offer[roomiest] / 1e9:,.1f} at most."
    )
    ours = [device for device in offer if few_chips(question, device)]
    if len(ours) > 1 and sum(map(offer.__getitem__, ours)) <= FEW_CHIPS and model.config.is_native:
        together = MEMORY_SHARE * sum(device.memory * offer[device] for device in ours)
        reason += f" Nor does it fit a pipeline of all the devices, with {together / 1e9:,.1f} GB."
    for factor in (1 << power for power in range(1, _MOST_CHIPS.bit_length())):
        larger = replace(question, offer={device: factor * n for device, n in offer.items()})
        screen = Screen(larger)
        alike = (screen.machines(device, "prefill", "target", False) for device in larger.offer)
        if any(alike) or any(screen.unlike_ratings()):
            found = _answer(larger, track)
            shortfall = f"{reason} These plans have up to {factor} times the chips."
            return replace(found, shortfall=" ".join(filter(None, (shortfall, found.shortfall))))
    raise PlanError(f"{reason} Nor would more of them help; offer a device with more memory")
