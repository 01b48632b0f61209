"""A request's constraints become a grammar, in llguidance's dialect of Lark. Workers follow it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from msgspec import structs

from ...grammar.messages import (
    CHECK_SECONDS,
    TOO_DEEP,
    TOO_LARGE,
    TOO_SLOW,
    Check,
    Constraint,
    JobResult,
    SpecialTokens,
)
from ...grammar.rules import Rules
from ...grammar.sandbox import GrammarDied, Sandbox
from ..errors import ApiError
from .answer import AnswerFormat
from .tools.formats import CallFormat
from .vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 512 << 10

_ALL_CHECKS_SECONDS = 3.0
_LEAST_CHECK_SECONDS = 0.02  # A usual schema takes a quarter of this.


def json_constraint(schema: dict[str, Any], strict: bool = False) -> Constraint:
    return Constraint("json", json.dumps(schema, ensure_ascii=False), strict)


ANY_OBJECT = json_constraint({"type": "object"})


@dataclass(frozen=True)
class AllowedCalls:
    arguments: dict[str, Constraint]  # By the function's name.
    required: bool
    parallel: bool

    @property
    def are_unconstrained(self) -> bool:
        """Whether the request promises nothing about the calls, so that they need no grammar."""
        strict = any(schema.strict for schema in self.arguments.values())
        return self.parallel and not (self.required or strict)


class GrammarBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = vocabulary.grammar_tokenizer
        self._sandbox = tokenizer and Sandbox(
            vocabulary.tokenizer.to_str(), vocabulary.size, tokenizer.eos_tokens
        )
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        self._special_tokens = [
            (token.content, id)
            for id, token in added.items()
            if tokenizer and id < vocabulary.size and tokenizer.is_special_token(id)
        ]
        self._results = lru_cache(64)(self._check)  # Agents send the same tools every turn.

    def build(
        self, answer_format: AnswerFormat, wanted: Constraint | None, calls: AllowedCalls | None
    ) -> tuple[str | None, list[str]]:
        """The grammar, or None if the output is unconstrained, and warnings for the client."""
        if not (wanted or (calls and not calls.are_unconstrained)):
            return None, []
        if calls and (syntax := answer_format.calls.syntax):
            own = {"syntax": syntax, "tokens": self._tokens_in(syntax.texts)}
            arguments = {name: structs.replace(a, **own) for name, a in calls.arguments.items()}
            calls = replace(calls, arguments=arguments)
        results = self._check_all(wanted, calls)
        rules = Rules(self._tokens_in(answer_format.markers))
        opening = rules.literal(
            "" if answer_format.continues else answer_format.calls.before_content
        )
        answers: list[str] = []
        if wanted and not (calls and calls.required):
            subject = "The schema" if wanted.kind == "json" else f"The {wanted.kind}"
            answer = rules.named(_rule(results[wanted], subject, "response_format"))
            answers.append(f"{opening} {answer}")
        if calls:
            allows_text = not (wanted or calls.required)
            after_trigger = self._calls(rules, answer_format, calls, results)
            answers += _with_calls(rules, answer_format.calls, after_trigger, opening, allows_text)
        start = f"{_thinking(rules, answer_format)} ({' | '.join(answers)})"
        return rules.grammar(start), _warnings(list(results.values()))

    def _check_all(
        self, wanted: Constraint | None, calls: AllowedCalls | None
    ) -> dict[Constraint, JobResult]:
        param = "tools" if calls else "response_format"
        if not self._tokenizer:
            message = "This model's tokenizer does not work in bytes, so no grammar can guide it."
            raise ApiError(400, message, code="unsupported_parameter", param=param)
        # A lenient tool can do without its schema, so those get what time is left.
        arguments = sorted(calls.arguments.values() if calls else (), key=lambda a: not a.strict)
        given = [wanted, *arguments] if wanted else arguments
        if sum(len(each.text.encode()) for each in given) > MAX_GRAMMAR_BYTES:
            raise _bad_schema(param, f"The schemas are larger than {MAX_GRAMMAR_BYTES >> 10} KiB.")
        try:
            return self._results(tuple(given))
        except GrammarDied as death:
            raise _bad_schema(param, f"The schema cannot be enforced: {death}.") from None

    def _calls(
        self,
        rules: Rules,
        answer_format: AnswerFormat,
        calls: AllowedCalls,
        results: dict[Constraint, JobResult],
    ) -> dict[str, str]:
        """All that follows each trigger."""
        style, literal = answer_format.calls, rules.literal
        arguments: dict[str, str] = {}
        for name, schema in calls.arguments.items():
            result = results[schema]
            if result.fault and not schema.strict:
                result = self._results((ANY_OBJECT,))[ANY_OBJECT]
            subject = f"The schema of the function {name!r}"
            arguments[name] = rules.named(_rule(result, subject, "tools"))

        @cache
        def call(head: str) -> str:
            alternatives = (f"{literal(head, name)} {rule}" for name, rule in arguments.items())
            return rules.named(f"({' | '.join(alternatives)}) {literal(style.tail)}")

        between = style.between if calls.parallel else None
        more = "" if between is None else f"({literal(between)} {call(style.head)})*"
        return {
            trigger: rules.named(
                f"{literal(style.opening)} {call(style.head_after(trigger))} {more} "
                f"{literal(style.end)}"
            )
            for trigger in style.triggers
        }

    def _tokens_in(self, texts: Iterable[str]) -> SpecialTokens:
        joined = "\0".join(texts)
        return tuple((name, id) for name, id in self._special_tokens if name in joined)

    def _check(self, constraints: tuple[Constraint, ...]) -> dict[Constraint, JobResult]:
        """Each one's rule, or its fault. Each may take half of the time that is left."""
        assert self._sandbox
        results = dict.fromkeys(constraints, JobResult(TOO_SLOW))
        left, process = _ALL_CHECKS_SECONDS, None
        for constraint in results:
            if (seconds := min(CHECK_SECONDS, left / 2)) < _LEAST_CHECK_SECONDS:
                break
            process = process or self._sandbox.fork()
            try:
                results[constraint] = process.call(Check(constraint, seconds))
                left -= results[constraint].seconds
            except GrammarDied as death:
                if str(death) not in (TOO_SLOW, TOO_LARGE, TOO_DEEP):
                    raise  # Not the schema's own fault, so not one to remember.
                results[constraint], left, process = JobResult(str(death)), left - seconds, None
        return results


def _thinking(rules: Rules, answer_format: AnswerFormat) -> str:
    if not (thinking := answer_format.thinking):
        return ""
    then = rules.literal(thinking.then) or r"/\n{1,2}/?"
    thought = f"{rules.text_until(thinking.closing)} {then}"
    return (
        thought if answer_format.is_thinking else f"({rules.literal(thinking.opening)} {thought})?"
    )


def _with_calls(
    rules: Rules, style: CallFormat, after: dict[str, str], opening: str, allows_text: bool
) -> list[str]:
    """The alternatives for a whole answer. `opening` begins one that is text."""
    trigger, calls = rules.literal(style.trigger), after[style.trigger]
    if style.bare:
        # The parser would take an object at the start for a call, or one after another trigger.
        others = "".join(f" & ~(TEXT {json.dumps(each)} TEXT)" for each in style.other_triggers)
        text = rules.lexeme(rf"/\s*\S(?s:.*)/ & ~(/{style.bare_pattern}/ TEXT){others}")
        triggers = f"({' | '.join(map(rules.literal, style.triggers))})"
        return [f"{triggers}{'' if style.opening else '?'} {calls}", *[text] * allows_text]
    if not allows_text:
        return [f"{trigger} {calls}"]
    if opening:
        return [f"{trigger} {calls}", f"{opening} TEXT"]
    return [*(f"{rules.text_until(each)} {after[each]}" for each in style.triggers), "TEXT"]


def _rule(result: JobResult, subject: str, param: str) -> str:
    if result.fault:
        raise _bad_schema(param, f"{subject} cannot be enforced: {result.fault[:300]}.")
    return result.rule


def _warnings(results: list[JobResult]) -> list[str]:
    warnings: list[str] = []
    if dropped := sorted({keyword for result in results for keyword in result.dropped}):
        warnings.append(f"Ignored schema keywords that cannot be enforced: {', '.join(dropped)}.")
    if any(result.fault for result in results):
        warnings.append("A function's schema cannot be enforced, so it takes any object.")
    return warnings


def _bad_schema(param: str, message: str) -> ApiError:
    return ApiError(400, message, code="invalid_json_schema", param=param)
