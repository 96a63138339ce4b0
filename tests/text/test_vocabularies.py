"""Real tokenizer files in the forms that checkpoints have them, against their makers' own libraries."""

import json
import shutil
from pathlib import Path

import mistral_common
import tokenizers
from huggingface_hub import snapshot_download
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import SentencePieceProcessor

from tailrace.server.text.tokenizer import Tokenizer
from tests.text.driving import chat, complete
from tests.text.templates import PLAIN
from tests.text.vocabularies import save_tokenizer

DATA = Path(mistral_common.__file__).with_name("data")
TEXT = "'The'  JavaScript's 1234\n\n1. /a/\n é🦊"
LLAMA_SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def checkpoint(folder, file=None, name=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.50.0"}')
    if file:
        shutil.copy(DATA / file, folder / name)
    return folder


def test_tekken_alone_and_with_a_wrong_split_give_mistrals_tokens(tmp_path):
    expected = Tekkenizer.from_file(DATA / "tekken_240911.json").encode(TEXT, bos=True, eos=False)
    tokenizer = Tokenizer(checkpoint(tmp_path, "tekken_240911.json", "tekken.json"), tmp_path)
    assert list(complete(TEXT, tokenizer).request.prompt) == expected
    prompt = chat(tokenizer.pretrained.chat_template, tokenizer=tokenizer).request.prompt
    assert tokenizer.decode(prompt) == "<s>[INST]Hello[/INST]"

    converted = checkpoint(tmp_path / "converted")
    tokenizer.backend.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(LLAMA_SPLIT), "isolated"
    )
    assert tokenizer.encode(TEXT) != expected[1:]
    tokenizer.backend.save(str(converted / "tokenizer.json"))
    assert Tokenizer(converted, converted).encode(TEXT) == expected[1:]


def test_a_sentencepiece_model_alone_gives_its_own_tokens(tmp_path):
    tokenizer = Tokenizer(checkpoint(tmp_path, "tokenizer.model.v1", "tokenizer.model"), tmp_path)
    expected = SentencePieceProcessor(str(DATA / "tokenizer.model.v1")).encode(TEXT, add_bos=True)
    assert list(complete(TEXT, tokenizer).request.prompt) == expected


def test_the_split_is_the_one_in_the_file():
    folder = Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["token*.json", "config.json"]
        )
    )
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert Tokenizer(folder, folder).encode(TEXT) == expected


def test_a_template_in_a_json_file_is_found(tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    assert Tokenizer(tmp_path, tmp_path).pretrained.chat_template == PLAIN
