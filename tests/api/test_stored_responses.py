import json

import openai
import pytest

from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.text.request import RequestError
from tests.api.scripted import HELLO, KEYS, MODEL, eventually

CALL = '<think>Hm.</think>Wait.<tool_call>{"name": "now", "arguments": {}}</tool_call>'
ASK = {"model": MODEL, "tools": [{"type": "function", "name": "now", "parameters": {}}]}


def reference(item_id):
    return {"type": "item_reference", "id": item_id}


@pytest.mark.parametrize("stream", [False, True])
def test_ids_and_references_give_the_prompt_that_the_whole_history_does(gpt, http, stream):
    def prompt(**fields):
        gpt.responses.create(**ASK, **fields)
        return http.engine.requests[-1].prompt

    http.engine.say(CALL)
    first = gpt.responses.create(**ASK, input=HELLO, instructions="Only this turn's.", stream=stream)
    first = list(first)[-1].response if stream else first
    assert gpt.responses.retrieve(first.id) == first
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Noon"}]
    whole = prompt(input=HELLO + first.output + result)
    assert prompt(input=result, previous_response_id=first.id) == whole
    assert prompt(input=HELLO + [reference(item.id) for item in first.output] + result) == whole
    assert prompt(input=HELLO + [{"id": item.id} for item in first.output] + result) == whole

    http.engine.say(" red fox")
    second = gpt.responses.create(**ASK, input=result, previous_response_id=first.id)
    assert second.previous_response_id == first.id
    gpt.responses.delete(first.id)
    history = HELLO + first.output + result + second.output + HELLO
    assert prompt(input="Hello", previous_response_id=second.id) == prompt(input=history)


@pytest.mark.parametrize("why", ["another key", "not stored", "deleted"])
def test_a_response_that_is_not_the_keys_to_read_does_not_exist(gpt, why):
    response = gpt.responses.create(model=MODEL, input="Hello", store=why != "not stored")
    if why == "deleted":
        gpt.responses.delete(response.id)
    reader = gpt.with_options(api_key=KEYS[why == "another key"]).responses
    for action in (reader.retrieve, reader.delete):
        with pytest.raises(openai.NotFoundError):
            action(response.id)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        reader.create(model=MODEL, input=[reference(response.output[0].id), *HELLO])
    with pytest.raises(openai.BadRequestError) as refused:
        reader.create(model=MODEL, input="Hello", previous_response_id=response.id)
    assert refused.value.code == "previous_response_not_found"


def test_what_a_stopped_stream_said_can_be_referred_to(gpt, http):
    http.engine.say(" red fox", ending=None)
    with gpt.responses.create(model=MODEL, input="Hello", stream=True) as stream:
        item = next(event.item for event in stream if event.type == "response.output_item.added")
    eventually(lambda: http.engine.aborted)
    http.engine.say("a")
    assert gpt.responses.create(model=MODEL, input=[*HELLO, reference(item.id), *HELLO]).output_text == "a"


def test_references_cannot_multiply_a_request_past_the_limit_of_a_body(gpt, http):
    http.engine.say(" red fox" * 200)
    item = gpt.responses.create(model=MODEL, input="Hello").output[0]
    assert http.post("/v1/responses", json={"input": [reference(item.id)] * 9000}).status_code == 413


def response(number):
    return {"id": f"resp_{number}", "output": [{"id": f"msg_{number}"}]}


def test_the_least_recently_used_make_room():
    store = ResponseStore(capacity=50_000)
    for number in range(100):
        store.add(response(number), [b"%d" % number * 1000])
        assert json.loads(store.item("msg_0")) == {"id": "msg_0"} and store.size <= 50_000
    assert store.get("resp_99").messages == (b"99" * 1000,)
    with pytest.raises(RequestError, match="not found"):
        store.item("msg_1")


def test_a_conversation_takes_its_messages_room_once_and_gives_it_all_back():
    store = ResponseStore()
    for number in range(100):
        store.add(response(number), [b"%03d" % turn * 3000 for turn in range(number + 1)])
    assert store.size < 1.5 * 100 * 9000
    for number in range(100):
        store.delete(f"resp_{number}")
    assert store.size == 0
