"""How model families write tool calls and reasoning, and how to tell from a chat template."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Format:
    """A call that a grammar enforces reads `opener before_name NAME after_name JSON closer`."""

    syntax: Literal[
        "json", "named", "xml", "gemma", "harmony"
    ]  # how the parser reads what follows the opener
    evidence: str  # templates of this family contain it, and those listed later do not
    opener: str  # empty if a call is bare JSON that starts the reply
    before_name: str
    after_name: str
    closer: str = ""
    separator: str | None = ""  # between calls; None if a reply holds only one
    answer_opener: str = ""
    thought: tuple[str, str] | None = None  # what stands before and after reasoning
    other_markers: tuple[str, ...] = ()  # more control tokens that the parser must see
    native: bool = True  # the template itself presents tools and calls
    short_ids: bool = False  # the template insists on call ids of nine letters and digits

    @property
    def markers(self) -> str:
        """Text in which all of the format's control tokens occur."""
        return " ".join(
            (self.opener, self.after_name, self.closer, *(self.thought or ()), *self.other_markers)
        )


HERMES = Format(
    "json", "<tool_call>", "<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n"
)
QWEN_XML = Format(
    "xml", "<parameter=", "<tool_call>", "\n<function=", ">\n", "\n</function>\n</tool_call>", "\n"
)
LLAMA = Format(
    "json", "ipython", "", '{"name": "', '", "parameters": ', "}", None, other_markers=("<|python_tag|>",)
)
MISTRAL = Format(
    "named", "[ARGS]", "[TOOL_CALLS]", "", "[ARGS]", other_markers=("[CALL_ID]",), short_ids=True
)
MISTRAL_LIST = Format(
    "json", "[TOOL_CALLS]", "[TOOL_CALLS]", ' [{"name": "', '", "arguments": ', "}]", short_ids=True
)
GEMMA = Format("gemma", "<|tool_call>", "<|tool_call>", "call:", "", "<tool_call|>", other_markers=('<|"|>',))
HARMONY = Format(
    "harmony",
    evidence="<|channel|>",
    opener="<|channel|>",
    before_name="commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    separator=None,
    answer_opener="<|channel|>final<|message|>",
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    other_markers=("<|call|>", "<|return|>"),
)
FORMATS = (HARMONY, GEMMA, QWEN_XML, HERMES, MISTRAL, MISTRAL_LIST, LLAMA)
THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))


def find_format(template: str) -> Format:
    """Any other model is taught the Hermes format in its prompt."""
    known = (form for form in FORMATS if form.evidence in template and "tool_calls" in template)
    form = next(known, replace(HERMES, native=False))
    thoughts = (pair for pair in THOUGHTS if any(marker in template for marker in pair))
    return replace(form, thought=form.thought or next(thoughts, None))
