"""From a chat to a request, as both chat routes and /tokenize need it."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..text.answer import AnswerFormat
from .fields import GenerationBody, Json, Nested
from .formats import FormatFields, ResponseFormat
from .history.messages import ChatMessage, check_newest
from .request import GenerationRequest, Preprocessor
from .tools import ToolFields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Reasoning(Nested):
    effort: Effort | None = None
    enabled: bool | None = None
    # OpenRouter's, which only earn a warning.
    exclude: object = None
    max_tokens: object = None


def _as_reasoning(given: object) -> object:
    if isinstance(given, bool):
        return {"enabled": given}
    return {"effort": given} if isinstance(given, str) else given


ReasoningField = Annotated[
    Reasoning, BeforeValidator(_as_reasoning, json_schema_input_type=Reasoning | Effort | bool)
]


class TemplateFields(ToolFields):
    """All that the chat template is given beside the messages."""

    reasoning_effort: Effort | None = None
    reasoning: ReasoningField = Reasoning()
    think: ReasoningField = Reasoning()  # Ollama's name.
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json = Field(default={}, max_length=64)

    @model_validator(mode="after")
    def _ends_in_one_way(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt are both true")
        return self

    def render(
        self, preprocessor: Preprocessor, messages: list[ChatMessage], param: str
    ) -> tuple[list[int], AnswerFormat]:
        check_newest(messages, param)
        effort = self.reasoning_effort or self.reasoning.effort or self.think.effort
        switches = self.enable_thinking, self.reasoning.enabled, self.think.enabled
        by_effort = None if effort is None else effort != "none"
        thinks = next((each for each in switches if each is not None), by_effort)
        options = {
            "reasoning_effort": effort,
            "enable_thinking": thinks,
            # DeepSeek's and Granite's name.
            "thinking": self.chat_template_kwargs.get("enable_thinking", thinks),
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return preprocessor.prompts.chat(
            [message.for_template() for message in messages],
            [function.for_template() for function in self.functions],
            {k: v for k, v in options.items() if v is not None} | self.chat_template_kwargs,
            preprocessor.check_length,
        )


class ConversationBody(GenerationBody, TemplateFields, FormatFields):
    def chat_request(
        self,
        preprocessor: Preprocessor,
        messages: list[ChatMessage],
        param: str,
        response_format: ResponseFormat,
        max_tokens: int | None,
        logprobs: int | None = None,
    ) -> GenerationRequest:
        """The arguments are the fields that the two chat routes name differently."""
        calls, wanted = self.allowed_calls(), self.constraint(response_format)
        keep = self.truncate_prompt_tokens
        reader = preprocessor.for_long_text() if keep else preprocessor
        tokens, answer_format = self.render(reader, messages, param)
        prompt = preprocessor.fit(tokens, max_tokens, keep)
        allowed = (each for each in self.functions if calls and each.name in calls.arguments)
        answer_format = answer_format.with_functions({f.name: f.parameters for f in allowed})
        asked = "parallel_tool_calls" in self.model_fields_set
        if calls and not (calls.are_unconstrained or answer_format.calls.is_known or asked):
            # Held to a format that it never learned, a model repeats its call instead of ending.
            calls = replace(calls, parallel=False)
        grammar, warnings = preprocessor.grammars.build(answer_format, wanted, calls)
        answer_format = answer_format.under_grammar() if grammar else answer_format
        sampling = self.sampling(grammar, logprobs)
        preprocessor.check_sampling(sampling, max_tokens, self.n)
        warnings = self._warnings(messages) + warnings
        return preprocessor.request(self, [prompt], sampling, warnings, answer_format)

    def _warnings(self, messages: list[ChatMessage]) -> list[str]:
        skipped = {tool.type for tool in self.tools if not tool.functions}
        omitted = {kind for message in messages for kind in message.content.omitted}
        ignored = {name for name in ("exclude", "max_tokens") if getattr(self.reasoning, name)}
        warnings = {
            "Skipped tools of type": skipped,
            "Left out content of type": omitted,
            "Ignored reasoning's": ignored,
        }
        return [f"{what} {', '.join(sorted(of)[:8])}." for what, of in warnings.items() if of]
