"""Real clients against the real server and a real chat model, whose template knows no tools."""

import asyncio
import json
import re
import sys
from pathlib import Path
from typing import Literal

import agents
import anthropic
import ollama
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.clients.isolation import run_isolated
from tests.programs import missing, program
from tests.servers import running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "secret"
CLIENTS = Path(__file__).parents[1] / "clients"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": MODEL, "temperature": 0}


class Place(BaseModel):
    """Looks up the weather."""

    city: Literal["Paris", "Oslo"]
    celsius: bool


@pytest.fixture(scope="module")
def url():
    flags = ["--max-model-len=1024", "--speculation=ngram"]
    with running_server(MODEL, *flags, env={"TAILRACE_API_KEY": KEY}) as server:
        yield server.url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def test_openai_chat_whole_and_streamed(client):
    whole = client.chat.completions.create(**GREEDY, messages=QUESTION, max_tokens=40, logprobs=True)
    with client.chat.completions.stream(
        **GREEDY, messages=QUESTION, max_tokens=40, logprobs=True, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_completions_with_a_seed(client):
    request = {"model": MODEL, "prompt": "Once upon a time", "seed": 7, "n": 2, "max_tokens": 12}
    whole = [choice.text for choice in client.completions.create(**request).choices]
    streamed = ["", ""]
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole and whole[0] != whole[1]


def test_openai_parse(client):
    chat = client.chat.completions.parse(**GREEDY, messages=WEATHER, response_format=Place)
    assert isinstance(chat.choices[0].message.parsed, Place)
    assert isinstance(client.responses.parse(**GREEDY, input=WEATHER, text_format=Place).output_parsed, Place)
    tools = [openai.pydantic_function_tool(Place)]
    with client.chat.completions.stream(
        **GREEDY, messages=WEATHER, tools=tools, tool_choice="required"
    ) as stream:
        [choice] = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Place)


def test_json_mode_asked_to_greet_ends(client):
    greeting = [{"role": "user", "content": "Say hello."}]
    reply = client.chat.completions.create(
        **GREEDY, messages=greeting, response_format={"type": "json_object"}, max_tokens=200
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]"}, r"\d{3}/[a-c]"),
        ({"choice": ["oui", 'né "non"']}, 'oui|né "non"'),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
        ({"grammar": 'root ::= "City: " [A-Z] [a-z]{4}'}, "City: [A-Z][a-z]{4}"),
    ],
)
def test_other_constraints(client, constraint, pattern):
    extra = {"structured_outputs": constraint}
    [choice] = client.chat.completions.create(**GREEDY, messages=QUESTION, extra_body=extra).choices
    assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"


def test_openai_responses(client):
    with client.responses.stream(**GREEDY, input=QUESTION, max_output_tokens=40) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    assert "Paris" in text
    assert text == client.responses.create(**GREEDY, input=QUESTION, max_output_tokens=40).output_text


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
    request = {"model": MODEL, "max_tokens": 40, "extra_body": {"temperature": 0}}
    assert "Paris" in client.messages.create(**request, messages=QUESTION).content[0].text
    assert isinstance(
        client.messages.parse(**request, messages=WEATHER, output_format=Place).parsed_output, Place
    )
    tools = [{"name": "weather", "input_schema": Place.model_json_schema()}]
    with client.messages.stream(
        **request, messages=WEATHER, tools=tools, tool_choice={"type": "any"}
    ) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use" and Place(**message.content[0].input)
    counted = client.messages.count_tokens(model=MODEL, messages=WEATHER, tools=tools)
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("protocol", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents_make_a_tool_round_trip(url, protocol):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # so small a model would call it for ever
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Looks up the weather."""
        asked.append(city)
        return "Sunny."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            settings = agents.ModelSettings(temperature=0, tool_choice="required", max_tokens=100)
            agent = agents.Agent(
                name="forecaster",
                model=protocol(MODEL, client),
                tools=[weather],
                model_settings=settings,
                output_type=Place,
            )
            result = agents.Runner.run_streamed(agent, WEATHER[0]["content"])
            async for _ in result.stream_events():
                pass
            return result

    assert isinstance(asyncio.run(run()).final_output, Place)
    assert len(asked) == 1


def test_langchain(url, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = ChatOpenAI(**GREEDY, base_url=f"{url}/v1", api_key=KEY, max_completion_tokens=40)
    assert "Paris" in "".join(chunk.text for chunk in model.stream(QUESTION))
    assert isinstance(model.with_structured_output(Place).invoke(WEATHER), Place)
    first, *rest = model.bind_tools([Place], tool_choice="Place").stream(WEATHER)
    call = sum(rest, first)
    assert Place(**call.tool_calls[0]["args"])
    history = [
        HumanMessage(WEATHER[0]["content"]),
        call,
        ToolMessage("Sunny.", tool_call_id=call.tool_calls[0]["id"]),
    ]
    assert model.invoke(history).text


def test_ollama_and_langchains_chat_ollama(url):
    headers = {"authorization": f"Bearer {KEY}"}
    client, options = ollama.Client(url, headers=headers), {"temperature": 0, "num_predict": 40}
    whole = client.chat(MODEL, QUESTION, options=options).message.content
    lines = client.generate(MODEL, QUESTION[0]["content"], options=options, stream=True)
    assert "Paris" in whole and "".join(line.response for line in lines) == whole

    model = ChatOllama(
        model=MODEL, base_url=url, **options, client_kwargs={"headers": headers}, validate_model_on_init=True
    )
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == whole
    assert isinstance(model.with_structured_output(Place).invoke(WEATHER), Place)


def test_the_jdks_http_client(url):
    body = json.dumps(GREEDY | {"messages": QUESTION, "max_tokens": 16})
    printed = run_isolated([url], program("java"), CLIENTS / "JdkClient.java", KEY, body)
    with_length, chunked, *events, done = filter(None, printed.splitlines())
    [text] = {json.loads(whole)["choices"][0]["message"]["content"] for whole in (with_length, chunked)}
    deltas = (json.loads(event[6:])["choices"][0]["delta"] for event in events if event.startswith("data: "))
    assert "Paris" in text and text == "".join(delta.get("content", "") for delta in deltas)
    assert done == "data: [DONE]"


def test_litellm_falls_back_when_the_context_overflows(url):
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    results = json.loads(
        run_isolated([url], sys.executable, CLIENTS / "litellm_client.py", KEY, MODEL, env=env)
    )
    assert len(results) == 4
    for whole, streamed, overflowed in results.values():
        assert "Paris" in whole and streamed == whole and overflowed == "From the fallback."


def test_pydantic_ai_has_the_same_conversation_in_each_protocol(url):
    results = json.loads(run_isolated([url], sys.executable, CLIENTS / "pydantic_ai_client.py", KEY, MODEL))
    assert results["stored responses"] == results["responses"]
    for result in results.values():
        assert len(result["asked"]) == 1 and result["city"] in ("Paris", "Oslo") and result["text"]


def test_vercels_sdk_refers_to_stored_items_in_its_second_turn(url):
    if not (CLIENTS / "node_modules").is_dir():
        missing("needs `npm ci --prefix tests/clients`")
    results = json.loads(run_isolated([url], program("node"), CLIENTS / "vercel_client.js", KEY, MODEL))
    responses, chat = results["responses"], results["chat"]
    assert responses["references"] == 1 and len(responses["asked"]) == 1 and responses["text"]
    assert responses | {"references": 0} == chat
