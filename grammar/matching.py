"""One grammar's process: the only code that gives llguidance what a client wrote."""

import signal
import time
from math import inf
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec.structs import replace

from .arguments import in_syntax
from .lark import relaxed_rule, to_rule
from .messages import CHECK_SECONDS, Check, Compile, Constraint, Follow, GrammarJob, JobResult

_COMPILE_SECONDS = 4 * CHECK_SECONDS  # A worker may be slower than the router that checked it.
# A token bucket of CPU time for each sequence: what each mask adds, and the most that it holds.
_MASK_SECONDS, _MOST_MASK_SECONDS = 0.05, 1.0
_TOKEN_SECONDS = 0.001  # More for each token, since a new attempt feeds a whole output at once.
_LONGEST_FORCED_BYTES = 4096
# Verbose errors quote the output. An optional property takes four items, and the library's limit on
# those would show only in mid-answer; this one is past what can be compiled in time.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=40_000)


def serve(tokenizer: LLTokenizer, connection: Connection) -> NoReturn:
    """Run jobs until the caller closes the connection, which raises EOFError."""
    compiled: LLMatcher | None = None
    matchers: dict[int, LLMatcher] = {}
    budgets: dict[int, float] = {}
    while True:
        job = msgspec.msgpack.decode(connection.recv_bytes(), type=GrammarJob)
        started = time.process_time()
        match job:
            case Check(constraint, seconds):
                _limit_cpu_time(seconds)
                reply = _check(constraint, tokenizer)
            case Compile(source):
                _limit_cpu_time(_COMPILE_SECONDS)
                compiled, reply = _matcher(source, tokenizer), JobResult()
            case Follow(sequence, tokens, ended):
                assert compiled, "compile first"
                budget = min(_MOST_MASK_SECONDS, budgets.get(sequence, inf) + _MASK_SECONDS)
                _limit_cpu_time(seconds := budget + _TOKEN_SECONDS * len(tokens))
                for each in ended:
                    matchers.pop(each, None)
                    budgets.pop(each, None)
                matchers[sequence] = matchers.get(sequence) or compiled.deep_copy()
                reply = _follow(matchers[sequence], tokens)
                budgets[sequence] = max(0.0, seconds - (time.process_time() - started))
        reply = replace(reply, seconds=time.process_time() - started)
        connection.send_bytes(msgspec.msgpack.encode(reply))


def _limit_cpu_time(seconds: float) -> None:
    """The signal has no handler, so it ends the process even inside the library."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _matcher(source: str, tokenizer: LLTokenizer) -> LLMatcher:
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)


def _check(constraint: Constraint, tokenizer: LLTokenizer) -> JobResult:
    def fault_of(rule: str) -> str:
        return LLMatcher.validate_grammar(f"start: {rule}", tokenizer, limits=_LIMITS)

    try:
        rule, dropped = to_rule(constraint), []
    except ValueError as error:
        return JobResult(str(error))
    if fault := fault_of(rule):
        is_lenient = constraint.kind == "json" and not constraint.strict
        if not (relaxed := is_lenient and relaxed_rule(constraint.text, lambda r: not fault_of(r))):
            return JobResult(_cause(fault))
        rule, dropped = relaxed
    if (own := in_syntax(constraint, rule)) and not fault_of(own):
        rule = own
    _matcher(f"start: {rule}", tokenizer).compute_bitmask()  # Most of the time that a worker needs.
    return JobResult(rule=rule, dropped=dropped)


def _cause(fault: str) -> str:
    """The library goes on to quote the grammar. A regex's own error comes after its quotation."""
    first, *rest = fault.splitlines()
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    return "".join([first.rpartition("JSON schema: ")[2], *causes[:1]])


def _follow(matcher: LLMatcher, tokens: list[int]) -> JobResult:
    matcher.consume_tokens(tokens)
    mask, forced = matcher.compute_bitmask(), []
    if 0 < len(matcher.compute_ff_bytes()) <= _LONGEST_FORCED_BYTES:
        forced = matcher.compute_ff_tokens()
    # A broken matcher allows only the end token, which would look like a normal stop.
    fault = matcher.get_error().partition("\n")[0].replace("NoExtensionBias", "no text fits it")
    return JobResult(fault, mask, forced)
