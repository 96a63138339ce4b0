"""A two-turn tool loop on real weights, through each protocol's own SDK, with and without thinking."""

import json
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import anthropic
import openai
import typer

QUESTION = "Weather in Paris?"
RESULT = json.dumps({"temperature_celsius": 17, "sky": "hail"})
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name."}},
    "required": ["city"],
}
TOOL = {"name": "get_weather", "description": "The current weather in a city."}
MAX_TOKENS = 1500


class Outcome(NamedTuple):
    name: str
    arguments: dict[str, Any]
    reasoned: bool
    answer: str
    prompt_tokens: int  # of the first turn
    cached_tokens: int  # of the second


def chat(url: str, model: str, thinking: bool) -> Outcome:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages: list[Any] = [{"role": "user", "content": QUESTION}]

    def turn() -> Any:
        tools: Any = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        return client.chat.completions.create(
            model=model,
            messages=messages,
            tools=tools,
            temperature=0,
            max_tokens=MAX_TOKENS,
            reasoning_effort="medium" if thinking else "none",
        )

    first = turn()
    message = first.choices[0].message
    [call] = message.tool_calls
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = turn()
    return Outcome(
        call.function.name,
        json.loads(call.function.arguments),
        bool(getattr(message, "reasoning", None)),
        second.choices[0].message.content,
        first.usage.prompt_tokens,
        second.usage.prompt_tokens_details.cached_tokens,
    )


def responses(url: str, model: str, thinking: bool) -> Outcome:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def turn(**request: Any) -> Any:
        tools: Any = [TOOL | {"type": "function", "parameters": SCHEMA}]
        return client.responses.create(
            model=model,
            tools=tools,
            temperature=0,
            max_output_tokens=MAX_TOKENS,
            reasoning={"effort": "medium" if thinking else "none"},
            **request,
        )

    first = turn(input=QUESTION)
    [call] = (item for item in first.output if item.type == "function_call")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = turn(input=[result], previous_response_id=first.id)
    return Outcome(
        call.name,
        json.loads(call.arguments),
        first.output[0].type == "reasoning",
        second.output_text,
        first.usage.input_tokens,
        second.usage.input_tokens_details.cached_tokens,
    )


def messages(url: str, model: str, thinking: bool) -> Outcome:
    client = anthropic.Anthropic(base_url=url, api_key="none")
    history: list[Any] = [{"role": "user", "content": QUESTION}]

    def turn() -> Any:
        request: Any = {"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinking else {}
        request["tools"] = [TOOL | {"input_schema": SCHEMA}]
        return client.messages.create(
            model=model, messages=history, max_tokens=MAX_TOKENS, extra_body={"temperature": 0}, **request
        )

    first = turn()
    [call] = (block for block in first.content if block.type == "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = turn()
    return Outcome(
        call.name,
        call.input,
        first.content[0].type == "thinking",
        "".join(block.text for block in second.content if block.type == "text"),
        first.usage.input_tokens + first.usage.cache_read_input_tokens,
        second.usage.cache_read_input_tokens,
    )


def run(loop: Callable[[str, str, bool], Outcome], url: str, model: str, thinking: bool) -> bool:
    started = time.perf_counter()
    outcome = loop(url, model, thinking)
    right = (
        (outcome.name, outcome.arguments) == (TOOL["name"], {"city": "Paris"})
        and outcome.reasoned == thinking
        and "17" in outcome.answer
        and "<" not in outcome.answer
    )
    seconds = time.perf_counter() - started
    print(
        f"{loop.__name__}, thinking {thinking}: {'right' if right else 'WRONG'}, {seconds:.0f} s, {outcome}",
        flush=True,
    )
    return right


def main(url: Annotated[str, typer.Argument(help="Of `tailrace serve HuggingFaceTB/SmolLM3-3B`.")]) -> None:
    model = openai.OpenAI(base_url=f"{url}/v1", api_key="none").models.list().data[0].id
    results = [
        run(loop, url, model, thinking) for thinking in (False, True) for loop in (chat, responses, messages)
    ]
    raise typer.Exit(not all(results))


if __name__ == "__main__":
    typer.run(main)
