"""One sequence's tokens become the deltas of a choice: its text, parts and logprobs."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from ...bridge.messages import Finish, Logprob, Scores, Tokens
from ..text.answer import AnswerParser, Part
from ..text.stream import Detokenizer, StopStrings
from ..text.vocabulary import Vocabulary
from .request import GenerationRequest, Prompt


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int  # In the choice's text.
    hidden: bool = False  # It adds no text, as an end token does.
    known: bool = True  # False for a prompt's first token, which has no logprob.


class Delta(NamedTuple):
    choice: int
    parts: list[Part]
    logprobs: list[TokenScore]
    finish: Finish | None = None
    truncates_call: bool = False  # The choice ends inside a tool call's arguments.
    is_draft: bool = False  # Its tokens were accepted drafts.


class ChoiceBuilder:
    def __init__(
        self, index: int, prompt: Prompt, request: GenerationRequest, vocabulary: Vocabulary
    ) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0
        self._index = index
        self._prompt = prompt
        self._marks_drafts = request.marks_drafts
        answer_format = request.answer_format
        # A completion goes on from its prompt, down to a leading space; a chat starts afresh.
        before = [] if answer_format else prompt.tokens
        self._detokenizer = Detokenizer(vocabulary.tokenizer, before)
        self._hidden = vocabulary.special_ids
        self._parser: AnswerParser | None = None
        if answer_format and (markers := answer_format.markers):
            self._hidden -= {vocabulary.special_tokens.get(marker) for marker in markers}
            self._parser = AnswerParser(answer_format)
        self._stops = StopStrings(request.stop)
        # Characters that are detokenized, and those of them that no stop string can take back.
        self._written = self._released = len(prompt.echo or "")
        self._scores: deque[TokenScore] = deque()  # Of text that is held back.

    def echo(self) -> list[Delta]:
        prompt = self._prompt
        if prompt.echo is None:
            return []
        first = [TokenScore(prompt.tokens[0], 0, [], 0, known=False)] if prompt.offsets else []
        return [Delta(self._index, [Part("content", prompt.echo)], first)]

    def add_scores(self, scores: Scores) -> Delta:
        offsets = self._prompt.offsets[scores.position : scores.position + len(scores.logprobs)]
        pairs = zip(scores.logprobs, offsets, strict=False)
        return Delta(self._index, [], [_token_score(logprob, offset) for logprob, offset in pairs])

    def add_tokens(self, tokens: Tokens) -> list[Delta]:
        """One delta, or two if the client wants accepted drafts apart from the target's token."""
        if not (self._marks_drafts and (count := tokens.accepted)):
            return [self._delta(tokens)]
        drafts, own = (
            replace(tokens, tokens=tokens.tokens[part], logprobs=tokens.logprobs[part])
            for part in (slice(count), slice(count, None))
        )
        first = self._delta(replace(drafts, finish=None) if own.tokens else drafts)
        rest = [self._delta(own)] if own.tokens and not first.finish else []
        return [first._replace(is_draft=True), *rest]

    def _delta(self, tokens: Tokens) -> Delta:
        parts: list[Part] = []
        finish, stops = tokens.finish, self._stops
        for at, token in enumerate(tokens.tokens):
            self.tokens += 1
            ends = finish == "stop" and at == len(tokens.tokens) - 1
            hidden = ends or token in self._hidden
            if at < len(tokens.logprobs):
                self._scores.append(_token_score(tokens.logprobs[at], self._written, hidden))
            if not hidden:
                parts += self._write(self._detokenizer.push(token))
            if stops.stopped:
                break
        if finish and not stops.stopped:
            parts += self._write(self._detokenizer.flush()) + self._release(stops.flush())
        if stops.stopped:
            finish = "stop"
        if finish and self._parser:
            parts += self._parser.flush()

        scores: list[TokenScore] = []
        everything = finish and not stops.stopped
        while self._scores and (everything or self._scores[0].offset < self._released):
            scores.append(self._scores.popleft())
        truncated = bool(finish and self._parser and self._parser.is_in_arguments)
        return Delta(self._index, parts, scores, finish, truncated)

    def _write(self, text: str) -> list[Part]:
        self._written += len(text)
        was_thinking = self._parser and self._parser.is_thinking
        parts = self._release(self._stops.push(text))
        self.reasoning_tokens += bool(was_thinking or (self._parser and self._parser.is_thinking))
        return parts

    def _release(self, text: str) -> list[Part]:
        self._released += len(text)
        if not text:
            return []
        return self._parser.push(text) if self._parser else [Part("content", text)]


def _token_score(logprob: Logprob, offset: int, hidden: bool = False) -> TokenScore:
    return TokenScore(logprob.token, logprob.logprob, logprob.top, offset, hidden)
