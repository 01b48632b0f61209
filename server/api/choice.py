"""One sequence's tokens become the deltas of a choice: its text, parts and logprobs."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...bridge.messages.attempts import Logprob, Scores, Tokens
from ...bridge.messages.base import Finish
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
    stop_string: str | None = None  # That ended it.
    is_draft: bool = False  # Its tokens were accepted drafts.
    prompt_logprobs: Sequence[Logprob] = ()


class ChoiceBuilder:
    def __init__(
        self, index: int, prompt: Prompt, request: GenerationRequest, vocabulary: Vocabulary
    ) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0
        self._index = index
        self._prompt = prompt
        self._request = request
        answer_format = request.answer_format
        # What goes on from its prompt keeps a leading space; a chat's new message starts afresh.
        is_new = answer_format and not answer_format.continues
        self._detokenizer = Detokenizer(vocabulary.tokenizer, [] if is_new else prompt.tokens)
        self._parser: AnswerParser | None = None
        if answer_format and answer_format.markers:
            self._parser = AnswerParser(answer_format)
        self._stops = StopStrings(request.stop, request.includes_stop)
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
        count = self._request.sampling.logprobs
        echoed = [
            TokenScore(each.token, each.logprob, each.top[:count], offset)
            for each, offset in zip(scores.logprobs, offsets, strict=False)
        ]
        apart = scores.logprobs if self._request.has_prompt_logprobs else ()
        return Delta(self._index, [], echoed, prompt_logprobs=apart)

    def add_tokens(self, tokens: Tokens) -> list[Delta]:
        """One delta, or two if the client wants accepted drafts apart from the target's token."""
        if not (self._request.marks_drafts and (count := tokens.accepted)):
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
        finish, stops, request = tokens.finish, self._stops, self._request
        for at, token in enumerate(tokens.tokens):
            self.tokens += 1
            ends = finish == "stop" and at == len(tokens.tokens) - 1
            hidden = (ends and not request.includes_stop) or token in request.hidden_tokens
            if (count := request.sampling.logprobs) is not None and at < len(tokens.logprobs):
                own = tokens.logprobs[at]  # It has more runners-up if a drafter learns from it.
                top = own.top[:count]
                self._scores.append(TokenScore(token, own.logprob, top, self._written, hidden))
            if not hidden:
                parts += self._write(self._detokenizer.push(token))
            if stops.found:
                break
        if finish and not stops.found:
            parts += self._write(self._detokenizer.flush()) + self._release(stops.flush())
        if stops.found:
            finish = "stop"
        if finish and self._parser:
            parts += self._parser.flush()

        scores: list[TokenScore] = []
        everything = finish and not stops.found
        while self._scores and (everything or self._scores[0].offset < self._released):
            scores.append(self._scores.popleft())
        truncated = bool(finish and self._parser and self._parser.is_in_arguments)
        return Delta(self._index, parts, scores, finish, truncated, stops.found)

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
