"""From a body to a message, in memory. Random weights say whatever the grammar lets them."""

from cluster import Cluster
from twinpool.bridge.messages.attempts import Tokens
from twinpool.server.api.chat import ChatBody
from twinpool.server.api.choice import ChoiceBuilder
from twinpool.server.api.request import Preprocessor
from twinpool.server.errors import ApiError
from twinpool.server.generation import Timings, Usage
from twinpool.server.text.grammars import GrammarBuilder
from twinpool.server.text.prompts import PromptEncoder
from twinpool.server.text.vocabulary import Vocabulary

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY, "strict": True}}
    for name in ("clock", "weather")
]
ASKED = [{"role": "user", "content": "Hi"}]
USAGE = Usage(0, 0, 0, 0, Timings("local", "", 0, 0, 0, 0, 0, 0, 0))


class Served:
    def __init__(self, model, template=None):
        self.vocabulary = Vocabulary(model)
        prompts = PromptEncoder(model, self.vocabulary, template)
        grammars = GrammarBuilder(self.vocabulary)
        self.preprocessor = Preprocessor(self.vocabulary, prompts, grammars, 2048)
        self._context = model.config.context
        self.cluster = Cluster(model, context=self._context)

    def to_request(self, kind=ChatBody, **fields):
        body = kind.parse(
            {"model": "m"} | ({"messages": ASKED} if kind is ChatBody else {}) | fields
        )
        return body, body.to_request(self.preprocessor)

    def prompt(self, **fields):
        (prompt,) = self.to_request(**fields)[1].prompts
        return self.vocabulary.decode_with_offsets(prompt.tokens)[0]

    def without_thinking(self, **fields):
        """The choice, once any reasoning that cannot be turned off has ended."""
        thinking = self.to_request(**fields)[1].answer_format.thinking
        return self.chat(thinking.opening + thinking.closing if thinking else "", **fields)

    def chat(self, script="", **fields):
        """The choice, of a model that has begun by writing `script`."""
        body, request = self.to_request(**fields)
        (prompt,), begun = request.prompts, self.vocabulary.tokenizer.encode(script).ids
        limit = min(len(begun) + 1200, self._context - len(prompt.tokens))
        answer = self.cluster.submit(prompt.tokens, limit, "split", request.sampling)
        if begun:  # As after a preemption.
            answer.sample.output += begun
            self.cluster.router._retry(answer.sample, self.cluster.now)
        self.cluster.settle()
        if isinstance(answer.ends[0], ApiError):
            raise answer.ends[0]
        writer = body.writer(self.preprocessor)
        choice = ChoiceBuilder(0, prompt, request, self.vocabulary)
        writer.add(*choice.add_tokens(Tokens("", 0, begun + answer.tokens, answer.ends[0])))
        return writer.whole(USAGE)["choices"][0]

    def reply_to(self, script, finish="length", **fields):
        """The whole reply, if the model wrote exactly `script`."""
        body, request = self.to_request(**fields)
        writer = body.writer(self.preprocessor)
        choice = ChoiceBuilder(0, request.prompts[0], request, self.vocabulary)
        tokens = self.vocabulary.tokenizer.encode(script).ids
        writer.add(*choice.add_tokens(Tokens("", 0, tokens, finish)))
        return writer.whole(USAGE)
