"""One sequence's tokens become the deltas of a choice: its text, parts and logprobs."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from ...bridge.messages import Finish, Logprob, Scores, Tokens
from ..text.answer import Answer, Part
from ..text.stream import Detokenizer, StopStrings
from ..text.vocabulary import Vocabulary
from .request import GenerationRequest, Prompt


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int  # In the choice's text.
    hidden: bool = False  # It adds no text, as an end token does.
    known: bool = True  # Nothing foretells a prompt's first token.


class Delta(NamedTuple):
    choice: int
    parts: list[Part]
    logprobs: list[TokenScore]
    finish: Finish | None = None
    cuts_a_call: bool = False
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
        form = request.form
        # A completion goes on from its prompt, down to a leading space; a chat starts afresh.
        self._detokenizer = Detokenizer(vocabulary.tokenizer, [] if form else prompt.tokens)
        self._hidden = vocabulary.control_ids
        if form and form.markers:
            self._hidden -= {vocabulary.controls.get(marker) for marker in form.markers}
        self._stops = StopStrings(request.stop)
        self._answer = Answer(form) if form and form.markers else None
        self._written = self._released = len(prompt.echo or "")  # Characters.
        self._scores: deque[TokenScore] = deque()  # Of text that is held back.

    def echo(self) -> list[Delta]:
        prompt = self._prompt
        if prompt.echo is None:
            return []
        first = [TokenScore(prompt.tokens[0], 0, [], 0, known=False)] if prompt.offsets else []
        return [Delta(self._index, [Part("content", prompt.echo)], first)]

    def scored(self, scores: Scores) -> Delta:
        offsets = self._prompt.offsets[scores.position : scores.position + len(scores.logprobs)]
        pairs = zip(scores.logprobs, offsets, strict=False)
        return Delta(self._index, [], [_placed(logprob, offset) for logprob, offset in pairs])

    def written(self, tokens: Tokens) -> list[Delta]:
        if not (self._marks_drafts and (count := tokens.accepted)):
            return [self._piece(tokens)]
        drafts, own = (
            replace(tokens, tokens=tokens.tokens[part], logprobs=tokens.logprobs[part])
            for part in (slice(count), slice(count, None))
        )
        first = self._piece(replace(drafts, finish=None) if own.tokens else drafts)
        rest = [self._piece(own)] if own.tokens and not first.finish else []
        return [first._replace(is_draft=True), *rest]

    def _piece(self, tokens: Tokens) -> Delta:
        parts: list[Part] = []
        finish, stops = tokens.finish, self._stops
        for at, token in enumerate(tokens.tokens):
            self.tokens += 1
            ends = finish == "stop" and at == len(tokens.tokens) - 1
            hidden = ends or token in self._hidden
            if at < len(tokens.logprobs):
                self._scores.append(_placed(tokens.logprobs[at], self._written, hidden))
            if not hidden:
                parts += self._write(self._detokenizer.push(token))
            if stops.stopped:
                break
        if finish and not stops.stopped:
            parts += self._write(self._detokenizer.flush()) + self._release(stops.flush())
        if stops.stopped:
            finish = "stop"
        if finish and self._answer:
            parts += self._answer.flush()

        scores: list[TokenScore] = []
        everything = finish and not stops.stopped
        while self._scores and (everything or self._scores[0].offset < self._released):
            scores.append(self._scores.popleft())
        cut = bool(finish and self._answer and self._answer.is_in_arguments)
        return Delta(self._index, parts, scores, finish, cut)

    def _write(self, text: str) -> list[Part]:
        self._written += len(text)
        was_thinking = self._answer and self._answer.is_thinking
        parts = self._release(self._stops.push(text))
        self.reasoning_tokens += bool(was_thinking or (self._answer and self._answer.is_thinking))
        return parts

    def _release(self, text: str) -> list[Part]:
        self._released += len(text)
        if not text:
            return []
        return self._answer.push(text) if self._answer else [Part("content", text)]


def _placed(logprob: Logprob, offset: int, hidden: bool = False) -> TokenScore:
    return TokenScore(logprob.token, logprob.logprob, logprob.top, offset, hidden)
