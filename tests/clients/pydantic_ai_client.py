"""For each protocol: a call of a tool, a typed answer, and then a second, streamed turn."""

import asyncio
import json
import sys
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, Tool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

key, name = sys.argv[1:]


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


async def converse(model, **settings):
    asked = []

    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Looks up the weather."""
        asked.append(city)
        return "Sunny."

    def force_one_call(context):
        """So small a model would otherwise never call, and once forced would never stop."""
        choice = {} if asked else {"tool_choice": ["weather"], "parallel_tool_calls": False}
        return {"temperature": 0, "max_tokens": 40} | settings | choice

    tool = Tool(weather, prepare=lambda context, definition: None if asked else definition)
    agent = Agent(model, tools=[tool], model_settings=force_one_call)
    first = await agent.run("What is the weather in Paris?")
    typed = await agent.run("Which city was it?", message_history=first.all_messages(), output_type=Place)
    async with agent.run_stream(
        "What is the capital of France?", message_history=typed.all_messages()
    ) as run:
        text = await run.get_output()
    return {"asked": asked, "city": typed.output.city, "text": text}


async def main():
    openai = OpenAIProvider(base_url="http://localhost:8000/v1", api_key=key)
    anthropic = AnthropicProvider(base_url="http://localhost:8000", api_key=key)
    responses = OpenAIResponsesModel(name, provider=openai)
    return {
        "chat": await converse(OpenAIChatModel(name, provider=openai)),
        "responses": await converse(responses),
        "stored responses": await converse(responses, openai_previous_response_id="auto"),
        "messages": await converse(AnthropicModel(name, provider=anthropic)),
    }


print(json.dumps(asyncio.run(main())))
