"""Loads a tokenizer from whichever files a checkpoint has, alike for the front end and the engine."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, pre_tokenizers, processors
from transformers import TokenizersBackend

# Mistral's own. Several of its repositories, and all that were tuned from them, hold Llama 3's instead.
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_SPLIT = (
    rf"{LEAD}?{UPPER}*{LOWER}+|{LEAD}?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONFIG = "tokenizer_config.json"
TEKKEN_TOKEN = ("<SPECIAL_999>", 999)


def load_tokenizer(folder: Path) -> TokenizersBackend:
    """Runs no code of the checkpoint's."""
    files = {file.name for file in folder.iterdir()}
    settings = json.loads((folder / CONFIG).read_bytes()) if CONFIG in files else {}
    if settings.get("complete"):  # as a GGUF file's is: the model's type must not choose another class
        return TokenizersBackend.from_pretrained(folder, fix_mistral_regex=False)
    # Imported late, since they bring in torch.
    from transformers import AutoTokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if "tekken.json" in files and "tokenizer.json" not in files:
        return with_bos(convert_tekken_tokenizer(str(folder / "tekken.json")))
    # transformers' own repair of the split would also be applied to other vocabularies.
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, fix_mistral_regex=False
    )
    backend = tokenizer.backend_tokenizer
    if type(tokenizer).__name__ == "GPT2Tokenizer" and "tokenizer.json" in files:
        # That class imposes GPT-2's split, though SmolLM2, for one, was trained with another.
        backend.pre_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).pre_tokenizer
    if backend.token_to_id(TEKKEN_TOKEN[0]) == TEKKEN_TOKEN[1]:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(TEKKEN_SPLIT), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    if not tokenizer.chat_template and "chat_template.json" in files:
        tokenizer.chat_template = json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
    bare = "tokenizer.model" in files and files.isdisjoint(("tokenizer.json", CONFIG))
    return with_bos(tokenizer) if bare and tokenizer.bos_token else tokenizer


def with_bos(tokenizer: TokenizersBackend) -> TokenizersBackend:
    """Models of these vocabularies were trained with one, which the file alone does not say."""
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos[0]} $A", special_tokens=[bos]
    )
    return tokenizer
