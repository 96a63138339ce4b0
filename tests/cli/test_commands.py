import pytest
import typer

from tailrace.server.bench.prose import prose
from tailrace.server.cli.chat import show
from tailrace.server.cli.files import read_text
from tests.api.scripted import HELLO, KEYS, scripted_server
from tests.cli.commands import run_tailrace
from tests.text.templates import TEMPLATES
from tests.text.vocabularies import save_tokenizer


def test_chat_keeps_the_history_until_it_is_cleared(model, llm):
    typed = f"Hello\n\nGo on\n{'word ' * 600}\n/clear\nHello\n/exit\nUnheard\n"
    flags = ["--system=Be brief.", "--seed=1", "--max-tokens=6", "--speculation=off"]
    result = run_tailrace("chat", model, *flags, typed=typed)
    messages = [{"role": "system", "content": "Be brief."}]
    for line in ("Hello", "Go on"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": llm.chat(messages, seed=1, max_tokens=6)[0].text})
    assert result.stdout == "".join(messages[turn]["content"] + "\n" for turn in (2, 4, 2))
    assert "Type /clear" in result.stderr


def test_chat_talks_to_a_server_and_says_why_when_it_cannot(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with scripted_server(save_tokenizer(tmp_path, template=TEMPLATES["hermes"])) as http:
        url, key = f"--url={http.base_url}/v1/", f"--api-key={KEYS[0]}"
        result = run_tailrace("chat", url, key, "--seed=7", typed=f"Hello\n{'word ' * 9000}\nGo on\n")
        first, second = http.engine.requests
        assert first.sampling.seed == 7 and second.prompt[: len(first.prompt)] == first.prompt
        [reply] = http.post("/v1/chat/completions", json={"messages": HELLO}).json()["choices"]
        assert result.stdout.count(reply["message"]["content"]) == 2 and "Type /clear" in result.stderr
        assert "API key is missing" in run_tailrace("chat", url).stderr
    gone = run_tailrace("chat", url, key)
    assert gone.returncode == 1 and gone.stderr.startswith("Error: Cannot get an answer")


def test_a_reply_cannot_command_the_terminal_and_ctrl_c_only_ends_it(capsys):
    def reply():
        yield "a\x1b[2Jb\r\n"
        raise KeyboardInterrupt

    assert show(reply()) == "a\x1b[2Jb\r\n"
    assert capsys.readouterr().out == "a[2Jb\n\n"


def test_perplexity_slides_over_a_file_longer_than_the_context(model, llm, tmp_path):
    text, file = prose(4000), tmp_path / "saved on Windows.txt"
    file.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    score = llm.score(text)
    assert len(score.tokens) > 512
    printed = run_tailrace("perplexity", model, file, "--speculation=off").stdout
    assert printed == f"Perplexity {score.perplexity:.4f} over {len(score.tokens) - 1} tokens\n"


@pytest.mark.parametrize("saved", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n\r\n", b"\na\rb\r"])
def test_text_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "text").write_bytes(saved)
    assert read_text(tmp_path / "text") == "a\nb"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_named_with_its_line(encoding, line, tmp_path):
    (tmp_path / "text").write_text("a\ncafé au lait", encoding=encoding)
    with pytest.raises(typer.BadParameter, match=f"line {line} of .* is not UTF-8"):
        read_text(tmp_path / "text")
