"""How each family writes its tool calls and its reasoning."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from ....grammar.messages import Quotes, Syntax, Tags
from ..scanner import any_of, loosely

T = TypeVar("T")

_NAME = r"(?P<name>[\w.:-]{1,128}+)(?=[^\w.:-])"
_JSON_HEAD = '{"name": "%s", "arguments": '
_JSON_HEADS = '{ "name" : "%s" , "arguments" :', '{ "name" : "%s" , "parameters" :'


@dataclass(frozen=True)
class CallFormat:
    """Calls are `trigger opening (head arguments tail) between (head arguments tail) end`."""

    trigger: str
    head: str  # With %s for the name.
    tail: str
    opening: str = ""
    between: str | None = None  # None if the model makes one call at a time.
    end: str = ""
    syntax: Syntax | None = None  # Of the arguments. None is JSON.
    # What the model may write instead. In a head, %i is a call's id.
    other_triggers: tuple[str, ...] = ()
    other_heads: tuple[str, ...] = ()
    forgets_end_tags: bool = False  # Of a value. The next argument or the tail then ends it.
    bare: bool = False  # A call that begins the answer needs no trigger.
    before_content: str = ""  # What begins an answer that is no call.
    tools_field: str = ""  # The template reads the tools from this field of the system message.
    result_role: str = "tool"
    is_known: bool = True  # The model was trained on it.

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object."""
        return self.head.lstrip().startswith("{")

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.trigger, *self.other_triggers

    @property
    def texts(self) -> list[str]:
        """All that it has of fixed text, which may name special tokens."""
        own = self.head, self.tail, self.opening, self.between or "", self.end, self.before_content
        return [
            *self.triggers,
            *self.other_heads,
            *own,
            *(self.syntax.texts if self.syntax else ()),
        ]

    def head_after(self, trigger: str) -> str:
        """What is left of the head, if the trigger is its start: `%s>` after `<function=`."""
        return (trigger and self.head.partition(trigger)[2]) or self.head

    def head_pattern(self, trigger: str = "") -> str:
        heads = *(_JSON_HEADS if self.is_json else [self.head_after(trigger)]), *self.other_heads
        pattern = "|".join(loosely(head, s=_NAME, i=r"\w{0,64}+") for head in heads)
        arguments = r"(?=\s*+[<{])" if isinstance(self.syntax, Tags) else r"\s*+(?=\{)"
        return rf"[\s\[]*+(?:{pattern}){arguments}"

    @property
    def bare_pattern(self) -> str:
        """What begins a call that has no trigger."""
        return r"[\s\[]*\{" if self.opening else r"\s*\{"

    @property
    def next_call_pattern(self) -> str:
        """What begins a further call that has no trigger of its own."""
        if self.head.lstrip().startswith("<"):
            return self.head_pattern()
        return any_of([] if self.syntax else ["{"])

    @cached_property
    def closing_pattern(self) -> str:
        """Any of the tags that follow a call."""
        others = (trigger.replace("<", "</", 1) for trigger in self.other_triggers)
        return any_of(re.findall(r"<[^<>]+>|```", "".join([self.tail, self.end, *others])))


class ThinkingFormat(NamedTuple):
    """An answer with reasoning is `opening reasoning closing then answer end`."""

    opening: str
    closing: str
    then: str = ""
    end: str = ""


HERMES = CallFormat("<tool_call>", f"\n{_JSON_HEAD}", "}\n</tool_call>", between="\n<tool_call>")
DEFAULT = replace(HERMES, is_known=False)
LLAMA = CallFormat("<|python_tag|>", '{"name": "%s", "parameters": ', "}", bare=True)
_LIST = CallFormat("[TOOL_CALLS]", _JSON_HEAD, "}", "[", ", ", "]")
_NAMED_HEADS = "%s[ARGS]", "%s[CALL_ID]%i[ARGS]"
MISTRAL_LIST = replace(_LIST, other_heads=_NAMED_HEADS)
MISTRAL_SPACED = replace(MISTRAL_LIST, opening=" [")
MISTRAL_NAMED = CallFormat(
    "[TOOL_CALLS]", "%s[ARGS]", "", between="[TOOL_CALLS]", other_heads=_NAMED_HEADS + _JSON_HEADS
)
GRANITE = replace(_LIST, trigger="<|tool_call|>", other_triggers=("<tool_call>",), bare=True)
PHI4 = replace(
    _LIST,
    trigger="<|tool_call|>",
    end="]<|/tool_call|>",
    tools_field="tools",
    result_role="tool_response",
)
QWEN3_CODER = replace(
    HERMES,
    head="\n<function=%s>\n",
    tail="</function>\n</tool_call>",
    syntax=Tags("<parameter=%s>\n", "\n</parameter>\n"),
    other_triggers=("<function=",),
    forgets_end_tags=True,
)
GLM45 = replace(
    HERMES,
    head="%s\n",
    tail="</tool_call>",
    syntax=Tags("<arg_key>%s</arg_key>\n<arg_value>", "</arg_value>\n"),
)
GLM47 = replace(
    GLM45,
    head="%s",
    between="<tool_call>",
    syntax=Tags("<arg_key>%s</arg_key><arg_value>", "</arg_value>"),
)
GEMMA4 = CallFormat(
    "<|tool_call>", "call:%s", "<tool_call|>", between="<|tool_call>", syntax=Quotes('<|"|>')
)
DEEPSEEK_V31 = CallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    between="",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
DEEPSEEK_V32 = CallFormat(
    "<｜DSML｜function_calls>",
    '<｜DSML｜invoke name="%s">\n',
    "</｜DSML｜invoke>\n",
    opening="\n",
    between="",
    end="</｜DSML｜function_calls>",
    syntax=Tags(
        '<｜DSML｜parameter name="%s" string="true">',
        "</｜DSML｜parameter>\n",
        before_json='<｜DSML｜parameter name="%s" string="false">',
    ),
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, trigger="<｜DSML｜tool_calls>", end="</｜DSML｜tool_calls>")
# Its end token, <|call|>, follows a call.
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    "%s <|constrain|>json<|message|>",
    "",
    before_content="<|channel|>final<|message|>",
)
HARMONY_THINKING = ThinkingFormat("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")

# The names are vLLM's. The first row whose texts are all in a template gives its format.
_CALL_FORMATS = (
    ("mistral", ["[ARGS]"], MISTRAL_NAMED),
    ("mistral", ["[TOOL_CALLS] ["], MISTRAL_SPACED),
    ("mistral", ["[TOOL_CALLS]"], MISTRAL_LIST),
    ("openai", ["<|channel|>"], HARMONY),
    ("gemma4", ["<|tool_call>"], GEMMA4),
    ("deepseek_v32", ["｜DSML｜", "function_calls>"], DEEPSEEK_V32),
    ("deepseek_v4", ["｜DSML｜"], DEEPSEEK_V4),
    ("deepseek_v3", ["<｜tool▁sep｜>", "```json"], DEEPSEEK_V3),
    ("deepseek_v31", ["<｜tool▁sep｜>"], DEEPSEEK_V31),
    ("qwen3_coder", ["<tool_call>", "<parameter="], QWEN3_CODER),
    ("glm47", ["</arg_key><arg_value>"], GLM47),
    ("glm45", ["<arg_key>"], GLM45),
    ("phi4_mini_json", ["<|/tool|>"], PHI4),
    ("granite", ["<|tool_call|>", "<|start_of_role|>"], GRANITE),
    ("hermes", ["<tool_call>", "tools"], HERMES),
    ("llama3_json", ["ipython", "tools", '"parameters":'], LLAMA),
    ("default", [], DEFAULT),
)
FORMAT_NAMES = tuple(sorted({name for name, _, _ in _CALL_FORMATS}))

_THINK = ThinkingFormat("<think>", "</think>")
_THINKING_FORMATS = (
    (["</think>", "<response>"], _THINK._replace(then="<response>", end="</response>")),  # Granite.
    (["<think>"], _THINK),
    (["</think>"], _THINK),
    (["THINK]"], ThinkingFormat("[THINK]", "[/THINK]")),
    (["<channel|>"], ThinkingFormat("<|channel>thought", "<channel|>")),  # Gemma 4.
)


def call_format_of(template: str, name: str | None = None) -> CallFormat:
    """The format that a template's source shows, or the one of this name that suits it best."""
    rows = [(texts, format) for own, texts, format in _CALL_FORMATS if name in (None, own)]
    return _first_shown(template, rows) or rows[-1][1]


def thinking_format_of(template: str, calls: CallFormat) -> ThinkingFormat | None:
    return HARMONY_THINKING if calls == HARMONY else _first_shown(template, _THINKING_FORMATS)


def _first_shown(template: str, rows: Iterable[tuple[list[str], T]]) -> T | None:
    return next((format for texts, format in rows if all(t in template for t in texts)), None)
