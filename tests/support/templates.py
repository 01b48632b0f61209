"""Small chat templates that write tool calls and thinking as each family's own do."""

import tiny
from twinpool.checkpoint.files import find

QWEN = """\
{%- if tools %}<|start|>system
<tools>{{ tools | tojson }}</tools><|end|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{{ "" if loop.last else "\\n" }}{% endfor %}<|end|>
{%- endfor %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% elif reasoning_effort == "high" %}<think>
{% endif %}"""
LLAMA = """\
{%- if tools is not none %}<|start|>system
Environment: ipython {{ tools | tojson(indent=1) }}<|end|>{% endif %}
{%- for m in messages %}<|start|>{{ "ipython" if m.role == "tool" else m.role }}
{% if "tool_calls" in m %}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|end|>{% endfor %}<|start|>assistant
"""
_MISTRAL = """\
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start|>
{%- if m.role == "tool" and m.tool_call_id | length != 9 %}{{ raise_exception("id") }}{% endif %}
{{- m.content }}{% if m.tool_calls %}CALLS{% endif %}<|end|>{% endfor %}<|start|>"""
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "[TOOL_CALLS] [{{ m.tool_calls | map(attribute='function') | map('tojson') | join(', ') }}]",
)
MISTRAL_NAMED = _MISTRAL.replace(
    "CALLS",
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)

# The template, its control tokens, and its other tokens.
FAMILIES = {
    "plain": (tiny.TEMPLATE, [], []),
    "qwen": (QWEN, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "qwen, spelled": (QWEN, [], []),
    "llama": (LLAMA, ["<|python_tag|>"], []),
    "mistral": (MISTRAL, ["[TOOL_CALLS]"], []),
    "mistral, named": (MISTRAL_NAMED, ["[TOOL_CALLS]", "[ARGS]"], []),
}


def model_of(family, folder):
    template, controls, added = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer(controls, added)
    settings = {"eos_token_id": tiny.END, "max_position_embeddings": 2048}
    return find(str(tiny.save_model(folder, tokenizer=tokenizer, template=template, **settings)))
