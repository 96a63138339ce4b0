"""The fields that clients of llama.cpp and vLLM send."""

from importlib import metadata

import pytest

from tests.api.scripted import BODIES, HELLO
from tests.text.driving import CONTEXT
from tests.text.vocabularies import tiny_tokenizer

COMPLETE = "/v1/completions"
SCHEMA = {"type": "array", "items": {"type": "boolean"}}


def sent(http, path=COMPLETE, **fields):
    body = {name: value for name, value in BODIES[path].items() if name != "max_tokens"}
    http.post(path, json=body | fields).raise_for_status()
    return http.engine.requests[-1]


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"json_schema": SCHEMA, "grammar": ""}, {"json": SCHEMA}),
        ({"json_schema": {}}, {"json": {}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json": SCHEMA}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choice": ["a"]}),
    ],
)
def test_other_servers_constraints_are_ours(http, fields, constraint):
    for path in (COMPLETE, "/v1/chat/completions"):
        grammar = sent(http, path, **fields).grammar
        assert grammar and grammar == sent(http, path, structured_outputs=constraint).grammar


@pytest.mark.parametrize("path", BODIES)
def test_llama_cpps_sampling_fields(http, path):
    neutral = {"typical_p": 1.0, "mirostat": 0, "dry_multiplier": 0, "repeat_last_n": 64, "top_n_sigma": -1}
    assert sent(http, path, n_predict=7, **neutral).max_tokens == 7
    endless = sent(http, path, max_tokens=-1, repeat_penalty=1.5, logit_bias=[[40, False], [41, 2]])
    assert len(endless.prompt) + endless.max_tokens == CONTEXT
    assert (endless.sampling.repetition_penalty, endless.sampling.logit_bias) == (1.5, ((40, -100), (41, 2)))
    assert sent(http, path, repeat_penalty=1.5, repeat_last_n=64).sampling.penalty_window == 64
    assert sent(http, path, seed=-1).sampling.seed != sent(http, path, seed=-1).sampling.seed


def test_llama_cpps_choices_and_probabilities(http):
    reply = http.post("/v1/chat/completions", json={"messages": HELLO, "n_cmpl": 2, "n_probs": 2}).json()
    assert [len(choice["logprobs"]["content"][0]["top_logprobs"]) for choice in reply["choices"]] == [2, 2]


def test_prompt_logprobs_have_vllms_shape_and_leave_the_answer_alone(http):
    body = {"prompt": [41, 42], "prompt_logprobs": 2}
    [choice] = http.post(COMPLETE, json=body).json()["choices"]
    label = tiny_tokenizer().label
    assert (choice["text"], choice["logprobs"]) == (" red fox", None)
    assert choice["prompt_logprobs"] == [
        None,
        {
            "42": {"logprob": -0.5, "rank": 1, "decoded_token": label(42)},
            "40": {"logprob": -9999.0, "rank": 2, "decoded_token": label(40)},
        },
    ]
    chat = http.post("/v1/chat/completions", json={"messages": HELLO, "prompt_logprobs": 0}).json()
    assert [next(iter(entry)) for entry in chat["prompt_logprobs"][1:]] == [
        str(token) for token in http.engine.requests[-1].prompt[1:]
    ]


def test_a_suffix_needs_a_model_that_fills_in_the_middle(http):
    error = http.post(COMPLETE, json={"prompt": "a", "suffix": "b"}).json()["error"]
    assert error["param"] == "suffix" and sent(http, suffix="")


def test_the_version(http):
    assert http.get("/version").json() == {"version": metadata.version("tailrace")}
