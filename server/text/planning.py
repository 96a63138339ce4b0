"""What a conversation lets its reply hold, and how that reply ends."""

from collections.abc import Sequence
from typing import NamedTuple

from tailrace.server.messages import ReasoningBudget
from tailrace.server.text.markup import Markup
from tailrace.server.text.parser import ReplySpec, Stage
from tailrace.server.text.request import Conversation, RequestError
from tailrace.server.text.template import ChatTemplate
from tailrace.server.text.thinking import SWITCHES
from tailrace.server.text.tokenizer import Tokenizer

PROMPT_TAIL = 16  # tokens; enough to hold a marker of reasoning


class ReplyPlan(NamedTuple):
    """The defaults are those of a plain completion."""

    spec: ReplySpec | None = None
    markup_tokens: frozenset[int] = frozenset()  # special tokens that the parser has to see
    ends: Sequence[int] = ()  # beside the checkpoint's EOS ids
    budget: ReasoningBudget | None = None
    shows_reasoning: bool = True
    continues_prompt: bool = True


def plan_reply(
    conversation: Conversation,
    prompt: Sequence[int],
    constrained: bool,
    template: ChatTemplate,
    tokenizer: Tokenizer,
) -> ReplyPlan:
    markup, named, choice = template.markup, conversation.named_tool, conversation.tool_choice
    tools = {
        tool.name: tool for tool in conversation.tools if choice != "none" and named in (None, tool.name)
    }
    must_call = named is not None or choice == "required"
    if must_call and not tools:
        raise RequestError("tool_choice: it asks for a tool that is not in tools.", "tool_choice")
    parallel = conversation.parallel_calls
    if parallel is None:  # forced to call, a model that was never trained to would repeat itself
        parallel = not (markup.taught and must_call)
    stage = stage_after(conversation, tokenizer.decode(prompt[-PROMPT_TAIL:]), markup)
    controls = template.thought_tokens | (template.call_tokens if tools or markup.final_header else {})
    spec = ReplySpec(
        markup, stage, tools, must_call, parallel and named is None, constrained, frozenset(controls)
    )

    # Some models think whatever their prompt says, and so have their thought closed at once.
    switched_on = any(conversation.template_variables.get(name) is True for name in SWITCHES)
    thinks = switched_on or (conversation.thinking is not False and conversation.reasoning_effort != "none")
    tokens, budget = conversation.reasoning_budget if thinks else 0, None
    if tokens is not None and (stage == "reasoning" or (stage == "start" and markup.thinks)):
        start, end = (tuple(tokenizer.encode_within(marker)) for marker in markup.thought)
        budget = ReasoningBudget(tokens, start if stage == "start" else (), end)
    continues = conversation.continue_final_message
    return ReplyPlan(spec, frozenset(controls.values()), template.turn_ends, budget, thinks, continues)


def stage_after(conversation: Conversation, prompt_tail: str, markup: Markup) -> Stage:
    start, end = markup.thought
    if conversation.continue_final_message:
        content = conversation.messages[-1].get("content") or ""
        return "reasoning" if content.lstrip().startswith(start) and end not in content else "continuation"
    if prompt_tail.rstrip().endswith(start):
        return "reasoning"
    return "answer" if prompt_tail.rstrip().endswith(end) and not markup.final_header else "start"
