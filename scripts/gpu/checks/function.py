"""Checks that a server answers correctly. Each returns its figures, or raises `Failed`."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from uuid import uuid4

from twinpool.bench.stream import TimedAnswer

from .reference import Answer, Reference
from .report import require
from .scales import Json, Scale
from .servers import Server, stream
from .vocabulary import Vocabulary

_TRAFFIC = {"split": "kv", "draft": "draft", "attention": "activations"}
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 1}
_CITIES = ["Oslo", "Lima", "Accra"]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": _CITIES}, "day": {"enum": list(range(1, 32))}},
    "required": ["city", "day"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Subject:
    server: Server
    reference: Reference
    vocabulary: Vocabulary
    scale: Scale
    has_drafter: bool

    @property
    def usual_paths(self) -> list[str]:
        return ["split", "draft" if self.has_drafter else "local"]

    def request(self, length: int | None = None, **fields: object) -> Json:
        length = length or self.scale.judged_prompts[0]
        prompt = self.vocabulary.prompt(length, seed=length)
        return {"prompt": prompt, "max_tokens": self.scale.judged_answer} | fields

    def ask(self, path: str, requests: list[Json]) -> list[Answer]:
        """All at once, and with nothing from the prefix cache. An answer for each choice."""

        def one(request: Json) -> list[Answer]:
            reply = self.server.post(path, request | {"cache_salt": uuid4().hex})
            return [self._answer(request, choice) for choice in reply["choices"]]

        with ThreadPoolExecutor(len(requests)) as clients:
            return [answer for answers in clients.map(one, requests) for answer in answers]

    def ask_on_usual_paths(self, *requests: Json) -> list[Answer]:
        return [answer for path in self.usual_paths for answer in self.ask(path, list(requests))]

    def _answer(self, request: Json, choice: Json) -> Answer:
        tokens, ids = self.vocabulary.tokens_of(choice["text"]), self.vocabulary.ids
        is_whole = choice["finish_reason"] == "stop" or len(tokens) == request["max_tokens"]
        require(is_whole, f"an answer has {len(tokens)} of {request['max_tokens']} tokens")
        logprobs: dict[int, dict[int, float]] = {}
        if "prompt_logprobs" in request:
            for position, top in enumerate(choice["prompt_logprobs"][1:], 1):
                logprobs[position] = {int(id): each["logprob"] for id, each in top.items()}
        if "logprobs" in request:
            tops = choice["logprobs"]["top_logprobs"][: len(tokens)]
            for position, top in enumerate(tops, len(request["prompt"])):
                logprobs[position] = {ids[text]: logprob for text, logprob in top.items()}
        return Answer(request, tokens, logprobs)


def on_path(path: str, subject: Subject) -> str:
    """One request alone, and then a batch, of which half ask for logprobs."""
    server, lengths = subject.server, subject.scale.judged_prompts
    batch = [subject.request(length) for length in lengths]
    batch += [subject.request(length, logprobs=2) for length in lengths]

    def traffic() -> dict[str, float]:
        kinds = _TRAFFIC.values()
        return {kind: server.idle_metric("bridge_bytes_total", kind=kind) for kind in kinds}

    before = traffic()
    answers = subject.ask(path, batch[:1]) + subject.ask(path, batch)
    figures = subject.reference.judge(answers)
    if kind := _TRAFFIC.get(path):
        require(traffic()[kind] > before[kind], f"the bridge carried no {kind} traffic")
    return figures


def on_transport(name: str, subject: Subject) -> str:
    """A transport that fails falls back, and then the answers are right all the same."""
    figures = on_path("split", subject)
    (link,) = subject.server.links()
    require(link["kv_transport"] == name, f"KV went by {link['kv_transport']}, and not {name}")
    return f"{name}, {link['kv_bytes_per_second'] / 1e9:.2f} GB/s; {figures}"


def drafts(subject: Subject) -> str:
    figures = []
    for path in "split", "draft":
        request = subject.request(max_tokens=3 * subject.scale.judged_answer)
        timings = subject.server.post(path, request)["timings"]
        accepted = timings["draft_tokens_accepted"]
        figures.append(f"{accepted} of {timings['draft_tokens']} accepted on {path}")
        require(accepted, figures[-1])
    return ", ".join(figures)


def longest_prompt(subject: Subject) -> str:
    request = subject.request(subject.scale.longest_prompt, logprobs=2)
    return subject.reference.judge(subject.ask("split", [request]))


def top_k_top_p(subject: Subject) -> str:
    nucleus = subject.request(temperature=1.0, top_p=0.3, seed=2)
    answers = subject.ask_on_usual_paths(subject.request(**_SAMPLED), nucleus, subject.request())
    require(answers[0].tokens != answers[2].tokens, "the sampled answer is the greedy one")
    return subject.reference.judge(answers)


def penalties(subject: Subject) -> str:
    """Without a bias, no token would come twice, and a penalty would change nothing."""
    prompt = subject.request()["prompt"]
    bias = dict.fromkeys([*prompt[:3], *subject.vocabulary.words[:3]], 8)
    answers = subject.ask_on_usual_paths(
        subject.request(logit_bias=bias, repetition_penalty=1.5),
        subject.request(logit_bias=bias, presence_penalty=1.0, frequency_penalty=0.5),
        subject.request(repetition_penalty=1.05, **_SAMPLED),
    )
    return subject.reference.judge(answers)


def logit_bias(subject: Subject) -> str:
    (plain,) = subject.ask("local", [subject.request()])
    bias = dict.fromkeys(subject.vocabulary.words[-50:], 3) | {plain.tokens[0]: -100}
    return subject.reference.judge(subject.ask_on_usual_paths(subject.request(logit_bias=bias)))


def min_tokens(subject: Subject) -> str:
    stop, least = subject.vocabulary.words[0], subject.scale.judged_answer // 2
    ending = {"stop_token_ids": [stop], "include_stop_str_in_output": True}
    request = subject.request(min_tokens=least, logit_bias={stop: 100}, **ending)
    answers = subject.ask_on_usual_paths(request)
    lengths = {len(answer.tokens) for answer in answers}
    require(lengths == {least + 1}, f"with min_tokens {least}, answers have {lengths} tokens")
    return subject.reference.judge(answers)


def json_schema(subject: Subject) -> str:
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": _SCHEMA}}
    constrained = {"response_format": form, "max_tokens": 64, "skip_special_tokens": True}
    chat = {"messages": [{"role": "user", "content": "Where, and when?"}]} | constrained
    for path in subject.usual_paths:
        reply = subject.server.post(path, chat | _SAMPLED, "chat/completions")
        trip = json.loads(reply["choices"][0]["message"]["content"])
        fits = list(trip) == ["city", "day"] and trip["city"] in _CITIES and 1 <= trip["day"] <= 31
        require(fits, f"{trip} does not follow the schema")
    answers = subject.ask_on_usual_paths(subject.request(logprobs=2, **constrained))
    return subject.reference.judge(answers)


def logprobs(subject: Subject) -> str:
    request = subject.request(logprobs=20, prompt_logprobs=2, repetition_penalty=1.05, **_SAMPLED)
    answers = subject.ask_on_usual_paths(request)
    positions = len(request["prompt"]) - 1 + request["max_tokens"]
    require(all(len(each.logprobs) == positions for each in answers), "some logprobs are missing")
    return subject.reference.judge(answers)


def several_samples(subject: Subject) -> str:
    answers = subject.ask_on_usual_paths(subject.request(n=4, **_SAMPLED))
    distinct = len({tuple(answer.tokens) for answer in answers[:4]})
    require(distinct == 4, f"4 samples gave {distinct} different answers")
    return subject.reference.judge(answers)


def killed_worker(subject: Subject) -> str:
    server, request = subject.server, subject.request(max_tokens=subject.scale.long_answer)
    victim, chunks = server.workers()["decode"]["pid"], []

    def on_text(text: str) -> None:
        chunks.append(text)
        if len(chunks) == 5:
            server.kill_worker(victim)

    async def read() -> TimedAnswer:
        async with server.connect("split") as http:
            return await stream(http, request, on_text)

    answer = asyncio.run(read())
    timings = answer.report["timings"]
    require(timings["failovers"], "the answer ended before its worker did")
    figures = subject.reference.judge([Answer(request, subject.vocabulary.tokens_of(answer.text))])
    return f"a pause of {max(answer.gaps):.2f} s, then on {timings['path']}; {figures}"


REQUESTS = {
    "top-k-top-p": top_k_top_p,
    "penalties": penalties,
    "logit-bias": logit_bias,
    "min-tokens": min_tokens,
    "json-schema": json_schema,
    "logprobs": logprobs,
    "several-samples": several_samples,
}
