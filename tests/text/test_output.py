"""From tokens to text."""

import random

import pytest

from tests.text.driving import complete, play
from tests.text.vocabularies import byte_level, sentencepiece, tiny_tokenizer

KINDS = pytest.mark.parametrize("kind", [byte_level, sentencepiece])
encode = tiny_tokenizer().encode


@KINDS
@pytest.mark.parametrize("prompt", ["Hello", "Hello 🦊"])
def test_characters_split_over_tokens_arrive_whole_with_their_spaces(kind, prompt):
    tokenizer, text = tiny_tokenizer(kind), " red 🦊é fox 日本語\ufffd"
    tokens = tokenizer.encode(prompt + text)[len(tokenizer.encode(prompt)) :]
    output = complete(prompt, tokenizer)
    pieces = [event.text for event in play(output, tokens)]
    assert "".join(pieces) == output.answer.text == text
    assert "🦊" in pieces


def test_any_bytes_read_as_a_whole_decode_reads_them():
    tokenizer, chance = tiny_tokenizer(), random.Random(0)
    for _ in range(200):
        tokens = chance.choices(range(4, 280), k=chance.randrange(1, 30))
        output = complete()
        play(output, tokens, per_step=chance.randrange(1, 5))
        assert output.answer.text == tokenizer.decode(tokens)


@KINDS
def test_a_run_of_invalid_bytes_is_not_held_back_for_ever(kind):
    tokenizer = tiny_tokenizer(kind)
    events = play(complete("Hello", tokenizer), tokenizer.encode("é")[-1:] * 200)
    assert sum(len(event.text) for event in events[:100]) > 60


@pytest.mark.parametrize("per_step", [1, 3, 100])
@pytest.mark.parametrize(
    ("said", "stop", "text", "finish", "tokens"),
    [
        (" the red", ["red fox"], " the red", "length", 2),
        (" the red fox the", ["red fox"], " the ", "stop", 3),
        ("Hello?\n the", ["\n"], "Hello?", "stop", 2),
        (" red red fox", [" red f", "zebra", ""], " red", "stop", 3),
        ("a🦊b", ["🦊"], "a", "stop", 5),
    ],
)
def test_stop_strings(said, stop, text, finish, tokens, per_step):
    output = complete(stop=stop)
    events = play(output, encode(said), per_step, finish="length")
    assert "".join(event.text for event in events) == text
    assert (output.answer.finish, len(output.answer.tokens)) == (finish, tokens)


def test_stop_strings_wait_for_min_tokens():
    output = complete(stop="x", min_tokens=3)
    play(output, encode("xaxbx"))
    assert output.answer.text == "xa"


def test_a_stop_token_is_counted_but_not_shown():
    output = complete(stop_token_ids=encode(" fox"))
    play(output, encode(" red fox"))
    assert (output.answer.text, len(output.answer.tokens)) == (" red", 2)


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<s>b")])
def test_special_tokens_show_only_on_request(skip, text):
    output = complete(skip_special_tokens=skip)
    play(output, encode("a<s>b"))
    assert output.answer.text == text


@KINDS
def test_token_labels_keep_spaces_and_bytes(kind):
    tokenizer = tiny_tokenizer(kind)
    labels = [tokenizer.label(token) for token in tokenizer.encode("Hello redé</s>")[-4:]]
    assert labels == [" red", "bytes:\\xc3", "bytes:\\xa9", "</s>"]
