"""Small chat templates that write turns, calls and reasoning as each family's do."""

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_tools(call, note=""):
    """`call` renders `name` and `arguments`, and `note` holds what else the family's templates mention."""
    return (
        f"{{# {note} #}}{{% if tools %}}Tools: {{{{ tools | tojson }}}}{{% endif %}}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% if m.role == 'tool' %} from {{ m.name }} {{ m.tool_call_id }}{% endif %}"
        "{% for c in m.tool_calls %}{% set name = c.function.name %}"
        "{% set arguments = c.function.arguments | tojson %}"
        f"{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    )


TEMPLATES = {
    "hermes": with_tools(
        '<tool_call>{"name": "{{ name }}", "arguments": {{ arguments }}}</tool_call>', "</think>"
    ),
    "xml": with_tools(
        "<tool_call><function={{ name }}><parameter=all>{{ arguments }}</tool_call>", "</think>"
    ),
    "llama": with_tools('{"name": "{{ name }}", "parameters": {{ arguments }}}', "ipython"),
    "mistral": with_tools("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}", "[THINK]"),
    "mistral_list": with_tools('[TOOL_CALLS] [{"name": "{{ name }}", "id": "{{ c.id }}"}]'),
    "gemma": with_tools("<|tool_call>call:{{ name }}{{ arguments }}<tool_call|>", "<channel|>"),
    "harmony": with_tools("<|channel|>commentary to=functions.{{ name }}<|message|>{{ arguments }}<|call|>"),
    "taught": PLAIN,
}
