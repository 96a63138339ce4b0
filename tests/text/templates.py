"""Real chat templates, read from the `trl` package, and two small ones of our own."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.text.vocabularies import tokenizer_with

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
OUR_FAMILIES = "deepseek_r1_distill|gemma|gptoss|llama3|mistral|olmo3|phi|qwen|smollm|tinyllama"
# Of models that we do not run. Nothing was written for their syntaxes.
STRANGERS = [
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "glm4moe",
    "glm5",
    "idefics3",
    "lfm2_v2",
    "minicpm5",
    "nemotron_3_nano",
]
REAL = [
    *sorted(path.stem for path in FOLDER.glob("*.jinja") if re.match(OUR_FAMILIES, path.stem)),
    *STRANGERS,
]
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")  # noqa: RUF001

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "hermes": (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% if m.role == 'tool' %} from {{ m.name }} {{ m.tool_call_id }}{% endif %}"
        '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
        '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>{% endfor %}'
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    ),
    # Like Granite 3.3: it explains its calls and its reasoning, and renders neither.
    "explaining": (
        "{% if tools %}To use these, write <|tool_call|> and a JSON list: {{ tools | tojson }}"
        "{% elif thinking %}Think within <think></think>, and answer within <response></response>.{% endif %}"
        + PLAIN
    ),
}


@cache
def real(name):
    """The template, and a tiny tokenizer that has its control tokens."""
    source = TEMPLATES.get(name) or (FOLDER / f"{name}.jinja").read_text()
    special = {
        *SPECIAL.findall(source),
        *["<|constrain|>"] * ("<|channel|>" in source),
        *["<|python_tag|>"] * ("ipython" in source),
    }
    plain = [
        marker
        for marker in ("<think>", "</think>", "<tool_call>", "</tool_call>")
        if f"</{marker.lstrip('</')}" in source
    ]
    return source, tokenizer_with(tuple(sorted(special)), tuple(plain))
