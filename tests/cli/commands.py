"""Runs the real `tailrace` command, on a model small enough to start quickly."""

import subprocess
import sys

from transformers import AutoTokenizer

from tailrace.models.hub import download
from tests.checkpoints import tiny_checkpoint


def tiny_chat_model(folder, context=512):
    """Random weights under a real tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    tokenizer.save_pretrained(folder)
    return tiny_checkpoint("llama", folder, vocab_size=len(tokenizer), max_position_embeddings=context)


def command(*arguments):
    return [sys.executable, "-m", "tailrace", *map(str, arguments)]


def run_tailrace(*arguments, typed=""):
    return subprocess.run(command(*arguments), input=typed, capture_output=True, text=True, timeout=600)
