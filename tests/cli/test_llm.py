import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tailrace.server.bench.prose import prose
from tailrace.server.text.request import RequestError
from tests.checkpoints import reference_logprobs

PROMPTS = ["The river", "A mill wheel turns", "Water"]
SEEDED = {"max_tokens": 12, "seed": 7}


def question(text):
    return [{"role": "user", "content": text}]


def texts(answers):
    return [answer.text for answer in answers]


def test_a_batch_and_threads_give_each_prompt_the_answer_it_gets_alone(llm):
    alone = [llm.generate(prompt, **SEEDED)[0].text for prompt in PROMPTS]
    assert len(set(alone)) == 3
    assert texts(llm.generate(PROMPTS, **SEEDED)) == alone
    assert texts(llm.generate(PROMPTS, n=2, **SEEDED))[::2] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: "".join(llm.stream(prompt, **SEEDED)), PROMPTS)) == alone
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_many_and_streams_the_same(llm):
    conversations = [question(prompt) for prompt in PROMPTS]
    answers = texts(llm.chat(conversations, **SEEDED))
    assert texts(llm.chat(conversations[1], **SEEDED)) == answers[1:2]
    assert "".join(llm.stream(conversations[2], **SEEDED)) == answers[2]


def test_chat_takes_tools_and_constraints(llm):
    [answer] = llm.chat(question("Well?"), structured_outputs={"choice": ["yes", "no"]}, seed=0)
    assert answer.text in ("yes", "no")
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "ring", "parameters": parameters}}
    [answer] = llm.chat(question("Ring."), tools=[tool], tool_choice=tool, seed=0)
    assert [call.name for call in answer.calls] == ["ring"]


def test_mistakes_are_named_and_harm_nothing(llm):
    with pytest.raises(TypeError, match="temprature"):
        llm.generate("a", temprature=0)
    with pytest.raises(RequestError, match="top_p"):
        llm.generate("a", top_p=2)
    with pytest.raises(RequestError, match="context length is 512"):
        llm.generate(["a", "word " * 600])
    with pytest.raises(RequestError, match="at least two tokens"):
        llm.score("")
    with pytest.raises(RequestError, match="stride"):
        llm.score("a b c", context=8, stride=8)
    assert len(llm.generate([5, 6, 7], max_tokens=3, ignore_eos=True)[0].tokens) == 3


@pytest.mark.parametrize("bos", [[], [1]])
@pytest.mark.parametrize(("context", "stride"), [(64, 32), (16, 5), (16, 15), (40, 20)])
def test_score_sees_each_token_once_in_its_window(llm, model, bos, context, stride):
    tokens = (bos + llm.score(prose(300)).tokens)[:40]
    expected, end = [], context
    while len(expected) < len(tokens) - 1:
        end = min(end, len(tokens))
        start = max(end - context, 0)
        rows = reference_logprobs(model, bos + tokens[start + len(bos) : end])
        expected += [rows[place - start - 1, tokens[place]].item() for place in range(len(expected) + 1, end)]
        end += stride
    assert llm.score(tokens, context, stride).logprobs == pytest.approx(expected, abs=1e-3)


def test_a_script_needs_no_main_guard_and_leaves_no_process(model):
    script = f"""
import sys, psutil, tailrace
assert "pydantic" not in sys.modules
llm = tailrace.LLM({str(model)!r}, speculation="off")
unfinished = llm.stream("Water", max_tokens=400)
next(unfinished)
print(psutil.Process().children()[0].pid)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stderr
    assert not psutil.pid_exists(int(result.stdout))
