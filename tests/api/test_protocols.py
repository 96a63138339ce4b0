"""Each protocol over a scripted engine, read by its own SDK where it has one."""

import json

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from tests.api.scripted import BODIES, HELLO, MODEL, sse
from tests.text.vocabularies import tiny_tokenizer

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALLS = (
    "<think>Hm.</think>One moment."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    '<tool_call>{"name": "now"}</tool_call>'
)
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the SDK marks /v1/completions


def prompt_sent(http):
    return tiny_tokenizer().decode(http.engine.requests[-1].prompt)


@pytest.mark.parametrize(
    ("prompt", "count"), [("Hello", 1), ([40, 41], 1), (["a", "b"], 2), ([[40], [41], [42]], 3), ("", 1)]
)
def test_every_form_of_prompt_with_several_choices(gpt, http, prompt, count):
    reply = gpt.completions.create(model=MODEL, prompt=prompt, n=2, seed=-1)
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (i, " red fox") for i in range(2 * count)
    ]
    assert [request.choice for request in http.engine.requests] == [0, 1] * count
    assert reply.usage.prompt_tokens == sum(len(request.prompt) for request in http.engine.requests[::2])
    assert reply.usage.completion_tokens == 4 * count


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_evaluation_harnesses_expect(http, max_tokens):
    prompt = tiny_tokenizer().encode("Hello é<|im_end|>")
    body = {"prompt": [prompt], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    logprobs, count = choice["logprobs"], len(prompt) + max_tokens
    assert choice["text"] == "Hello é<|im_end|>" + " red" * max_tokens
    assert logprobs["token_logprobs"] == [None] + [-0.5] * (count - 1)
    assert logprobs["text_offset"] == [0, 5, 6, 6, 7, 17][:count]
    assert logprobs["top_logprobs"][0] is None
    assert logprobs["top_logprobs"][4] == {"<|im_end|>": -0.5, tiny_tokenizer().label(40): -9999.0}


def test_a_completion_streams_what_it_would_answer(http):
    http.engine.say("é red the red fox", cached=1)
    body = {"prompt": "Hello", "stop": "red fox", "logprobs": 1, "echo": True}
    whole = http.post("/v1/completions", json=body).json()
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage, done = sse(
        http.post("/v1/completions", json=body | {"stream": True, "stream_options": options})
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole["choices"][0]["text"] == "Helloé red the "
    for name, values in whole["choices"][0]["logprobs"].items():
        assert [value for choice in choices for value in choice["logprobs"][name]] == values
    assert [choice["finish_reason"] for choice in choices] == [None] * 5 + ["stop"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert (usage["choices"], usage["usage"], done) == ([], whole["usage"], "[DONE]")
    assert usage["usage"]["prompt_tokens_details"]["cached_tokens"] == 1


def test_a_stop_string_aborts_the_engines_work(http):
    http.engine.say(" red fox", ending=None)
    assert (
        http.post("/v1/completions", json={"prompt": "a", "stop": "fox"}).json()["choices"][0]["text"]
        == " red "
    )
    assert http.engine.aborted == [http.engine.requests[0].id]


def test_chat_with_reasoning_and_two_calls(gpt, http):
    http.engine.say(CALLS)
    request = {"model": MODEL, "messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]}
    whole = ChatCompletion.model_validate(http.post("/v1/chat/completions", json=request).json())
    with gpt.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.role, message.content, choice.finish_reason) == (
            "assistant",
            "One moment.",
            "tool_calls",
        )
        assert message.reasoning == message.reasoning_content == "Hm."
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("weather", '{"city": "Oslo"}'), ("now", "{}")]
        assert len({call.id for call in message.tool_calls}) == 2
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4


def test_chat_sends_the_role_with_the_first_token_and_logprobs_with_bytes(http):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 2}
    first, second, _ = sse(http.post("/v1/chat/completions", json=body))
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": " red"}
    [entry] = second["choices"][0]["logprobs"]["content"]
    assert (entry["token"], bytes(entry["bytes"]), len(entry["top_logprobs"])) == (" fox", b" fox", 2)


def test_chat_takes_parts_nulls_and_fields_that_it_does_not_know(http):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "R",
            "tool_calls": [{"id": "c", "function": FUNCTION}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "T"},
    ]
    extras = {"temperature": None, "tools": None, "store": True, "user": "u", "metadata": {}, "new_thing": 1}
    options = {"max_completion_tokens": 1, "prediction": {"type": "content", "content": " fox"}, "top_k": 5}
    assert http.post("/v1/chat/completions", json={"messages": messages, **extras, **options}).is_success
    assert prompt_sent(http) == (
        "<|im_start|>system\nA\nB<|im_end|><|im_start|>assistant\n(R)"
        '<tool_call>{"name": "weather", "arguments": {}}</tool_call><|im_end|>'
        "<|im_start|>tool\nT from weather c<|im_end|><|im_start|>assistant\n"
    )
    [request] = http.engine.requests
    assert (request.max_tokens, request.sampling.top_k) == (1, 5)
    assert tiny_tokenizer().decode(request.prediction) == " fox"


def test_responses_announce_every_item_and_end_with_what_they_announced(gpt, http):
    http.engine.say(CALLS)
    request = {"model": MODEL, "input": "Hello", "tools": [{"type": "function", **FUNCTION}]}
    events = sse(http.post("/v1/responses", json=request | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call", "function_call"]
    for item, text in zip(done, ["Hm.", "One moment.", '{"city": "Oslo"}', "{}"], strict=True):
        assert (
            "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == text
        )

    with gpt.responses.stream(**request) as stream:
        assert stream.get_final_response().output_text == "One moment."
    whole = Response.model_validate(http.post("/v1/responses", json=request).json())
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "T"} for call in whole.output[2:]
    ]
    gpt.responses.create(model=MODEL, instructions="I", input=[*HELLO, *whole.output, *results])
    assert prompt_sent(http).count("<|im_start|>assistant") == 2
    assert "(Hm.)One moment.<tool_call>" in prompt_sent(http) and "T from now" in prompt_sent(http)


def test_responses_with_a_custom_tool_in_a_namespace(gpt, http):
    http.engine.say('<tool_call>{"name": "files__patch", "arguments": {"input": "+a\\n"}}</tool_call>')
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    with gpt.responses.stream(model=MODEL, input="Hello", tools=tools) as stream:
        [call] = stream.get_final_response().output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "+a\n",
    )
    gpt.responses.create(model=MODEL, input=[*HELLO, call], tools=tools)
    assert '{"name": "files__patch", "arguments": {"input": "+a\\n"}}' in prompt_sent(http)


def test_a_response_cut_short_is_incomplete(gpt):
    reply = gpt.responses.create(model=MODEL, input="Hello", max_output_tokens=1)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_messages_with_thinking_and_tools(claude, http):
    http.engine.say(CALLS, cached=3)
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: 123"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    tools = [{"name": "weather", "input_schema": FUNCTION["parameters"]}]
    request = {"model": MODEL, "messages": HELLO, "system": system, "tools": tools}
    assert claude.messages.create(**request, max_tokens=10_000).content[0].text == "One moment."
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    whole = claude.messages.create(**request, max_tokens=10_000)
    assert "system\nBe brief.<" in prompt_sent(http)
    with claude.messages.stream(**request, max_tokens=10_000) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, weather, now = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "One moment.", "tool_use")
        assert (weather.name, weather.input, now.input) == ("weather", {"city": "Oslo"}, {})
        assert message.usage.input_tokens + 3 == claude.messages.count_tokens(**request).input_tokens
        assert message.usage.output_tokens == len(http.engine.tokens)

    result = {
        "type": "tool_result",
        "tool_use_id": whole.content[2].id,
        "content": [{"type": "text", "text": "T"}],
    }
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    claude.messages.create(model=MODEL, max_tokens=1, messages=HELLO + turns)
    assert "(Hm.)One moment.<tool_call>" in prompt_sent(http) and "tool\nT from weather" in prompt_sent(http)


def test_messages_continue_a_prefill_and_name_their_stop(claude, http):
    messages = [*HELLO, {"role": "assistant", "content": "The"}]
    reply = claude.messages.create(model=MODEL, max_tokens=9, messages=messages, stop_sequences=["fox"])
    assert prompt_sent(http).endswith("assistant\nThe")
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " red ",
        "stop_sequence",
        "fox",
    )


def test_an_error_in_mid_stream_is_raised_by_the_sdks(gpt, claude, http):
    http.engine.say(" red fox", ending="error")
    with pytest.raises(openai.APIError, match="Scripted"):
        list(gpt.chat.completions.create(model=MODEL, messages=HELLO, stream=True))
    with pytest.raises(openai.APIError, match="Scripted"):
        list(gpt.responses.create(model=MODEL, input="Hello", stream=True))
    with pytest.raises(anthropic.APIError, match="Scripted"):
        list(claude.messages.create(model=MODEL, messages=HELLO, max_tokens=9, stream=True))


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "change", "field"),
    [
        ("/v1/completions", {"prompt": [10**6]}, "prompt"),
        ("/v1/completions", {"prompt": [-1]}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": [[]]}, "prompt"),
        ("/v1/completions", {"prompt": None}, "prompt"),
        ("/v1/completions", {"max_tokens": 10**30}, "max_tokens"),
        ("/v1/completions", {"min_tokens": 501}, "min_tokens"),
        ("/v1/completions", {"temperature": -1}, "temperature"),
        ("/v1/completions", {"logit_bias": {"1000000": 1}}, "logit_bias"),
        ("/v1/completions", {"stop_token_ids": [10**6]}, "stop_token_ids"),
        ("/v1/completions", {"prompt_logprobs": 1}, "prompt_logprobs"),
        ("/v1/completions", {"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema"),
        ("/v1/completions", {"grammar": "root ::= ("}, "grammar"),
        ("/v1/completions", {"repeat_penalty": 0}, "repeat_penalty"),
        ("/v1/completions", {"mirostat": 2}, "mirostat"),
        ("/v1/completions", {"typical_p": 0.9}, "typical_p"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        ("/v1/completions", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("/v1/completions", {"structured_outputs": {"json": "[]"}}, "structured_outputs"),
        ("/v1/completions", {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "robot"}]}, "messages.0.role"),
        ("/v1/chat/completions", {"messages": IMAGE}, "messages.0.content.0.type"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("/v1/chat/completions", {"tool_choice": {"function": {}}}, "tool_choice"),
        ("/v1/chat/completions", {"response_format": {"type": "json_schema"}}, "response_format"),
        ("/v1/chat/completions", {"n": 0}, "n"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ("/v1/responses", {"input": [{"role": "user"}]}, "input.0"),
        ("/v1/responses", {"input": []}, "input"),
    ],
)
def test_bad_input_is_refused_by_name_before_a_stream_starts(http, path, change, field):
    response = http.post(path, json=BODIES[path] | change | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert field in error["message"] and not http.engine.requests


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"n": NaN}'])
def test_a_body_that_is_no_request_is_refused(http, body):
    response = http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400 and "body" in response.json()["error"]["message"]


@pytest.mark.parametrize(("depth", "status"), [(190, 200), (210, 400)])
def test_nesting_is_served_up_to_its_limit(http, depth, status):
    deep = json.loads('{"<s>": ' * depth + "1" + "}" * depth)
    tools = [{"type": "function", "name": "f", "parameters": deep}]
    assert (
        http.post(
            "/v1/responses",
            json={
                "input": "a",
                "tools": tools,
                "metadata": deep,
                "max_output_tokens": 1,
                "tool_choice": "none",
            },
        ).status_code
        == status
    )
    assert (
        http.post("/tokenize", json={"messages": HELLO, "tools": [{"function": tools[0]}]}).status_code
        == status
    )


def test_a_body_saved_on_windows_is_read(http):
    body = json.dumps({"prompt": "é"}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert http.post("/v1/completions", content=body, headers={"content-type": "application/json"}).is_success


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_model_is_not_found(http, path):
    assert http.post(path, json=BODIES[path] | {"model": "alias"}).json()["model"] == "alias"
    response = http.post(path, json=BODIES[path] | {"model": "other"})
    assert (response.status_code, response.json()["error"]["type"]) == (404, "not_found_error")
    assert ("type" in response.json()) == (path == "/v1/messages")


def test_models_and_the_tokenizers_routes(gpt, http):
    assert [(model.id, model.max_model_len) for model in gpt.models.list()] == [
        (MODEL, 2048),
        ("alias", 2048),
    ]
    counted = http.post("/tokenize", json={"prompt": "Hello fox", "return_token_strs": True}).json()
    assert (counted["count"], counted["token_strs"]) == (2, ["Hello", " fox"])
    assert http.post("/detokenize", json={"tokens": counted["tokens"]}).json() == {"prompt": "Hello fox"}
    gpt.chat.completions.create(model=MODEL, messages=HELLO)
    assert http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == list(
        http.engine.requests[0].prompt
    )
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert (
        http.post("/tokenize", json={}).status_code
        == http.post("/detokenize", json={"tokens": [-1]}).status_code
        == 400
    )


def test_metrics_have_the_names_that_dashboards_read(http):
    def scrape():
        families = text_string_to_metric_families(http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        values = {}
        for sample in samples:
            if sample.labels.get("model_name") == MODEL:
                name = sample.name.removeprefix("vllm:")
                values[name] = values.get(name, 0) + sample.value
        return values

    http.post("/v1/completions", json={"prompt": "a"})
    before = scrape()
    http.post("/v1/completions", json={"prompt": [40, 41, 42]})
    after = scrape()
    once = ["time_to_first_token", "inter_token_latency", "e2e_request_latency"]
    once += [f"request_{stage}_time" for stage in ("queue", "prefill", "decode")]
    growth = {f"{name}_seconds_count": 1 for name in once} | {"request_success_total": 1}
    growth |= {"prompt_tokens_total": 3, "request_prompt_tokens_sum": 3}
    growth |= {"generation_tokens_total": 2, "request_generation_tokens_sum": 2}
    growth |= {"num_preemptions_total": 0, "prefix_cache_queries_total": 0, "prefix_cache_hits_total": 0}
    assert {name: after[name] - before[name] for name in growth} == growth
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cache_config_info"]
    assert [after[name] for name in gauges] == [3, 0, 0.25, 1]
