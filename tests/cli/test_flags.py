"""Command lines as people write them for `vllm serve`."""

import shlex
import textwrap
from importlib import metadata

import pytest
import typer
import yaml
from typer.testing import CliRunner

from tailrace.server.cli import app
from tailrace.server.cli.model_list import model_list
from tailrace.server.service.choice import FLAG_FIELDS, ModelChoice

YARN = '{"rope_type": "yarn", "factor": 4.0}'


def parse(line):
    serve = typer.main.get_command(app).commands["serve"]
    parsed = serve.make_context("serve", shlex.split(line)).params
    return {name: list(value) if isinstance(value, tuple) else value for name, value in parsed.items()}


@pytest.fixture(autouse=True)
def keep_the_tests_log(monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **settings: None)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m -tp 2 --dtype half", {"tensor_parallel_size": 2, "dtype": "float16"}),
        (
            "m --max-model-len 8k --kv_cache_memory_bytes=1.5G",
            {"max_model_len": 8000, "kv_cache_memory_bytes": 3 << 29},
        ),
        ("m --max-model-len 8K", {"max_model_len": 8192}),
        ("m --max-model-len auto", {"max_model_len": None}),
        ("--max-model-len -1 m", {"max_model_len": None}),
        ("m --served-model-name a b --port 1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--served-model-name a b --model=m", {"served_model_name": ["a", "b"]}),
        ("--api-key -key m --served-model-name a --served-model-name b", {"api_key": ["-key"]}),
        ("""m --allowed-origins '["*"]'""", {"allowed_origins": ["*"]}),
        (
            f"m --rope-scaling '{YARN}'",
            {"hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}},
        ),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d x""",
            {"hf_overrides": {"a": {"b": 1, "c_d": "x"}}},
        ),
        ("--require-api-key m --no-api-key", {"require_api_key": False}),
        ("--trust-remote-code m -q awq --download-dir d", {"quantization": None, "download_dir": "d"}),
    ],
)
def test_vllms_spellings(line, expected):
    parsed = parse(line)
    assert parsed["model"] == "m" and {name: parsed[name] for name in expected} == expected


def test_needless_flags_get_one_line_in_the_log(caplog):
    needless = """--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=qwen3
        --trust_remote_code --enable-chunked-prefill --tokenizer_mode mistral --load_format mistral
        --limit-mm-per-prompt.image 0"""
    assert parse(f"{needless} m") == parse("m")
    [line] = caplog.messages
    assert line.count("--") == needless.count("--")


@pytest.mark.parametrize(
    "flags",
    [
        "--logits-processors x",
        "--max-model-len 1.5",
        "--max-model-len 0",
        "--hf-overrides [1]",
        "-pp 2",
        "--port",
        "--config absent",
    ],
)
def test_what_cannot_be_honoured_is_refused(flags):
    result = CliRunner().invoke(app, ["serve", "m", *flags.split()])
    assert result.exit_code == 2 and "Error" in result.output


def test_the_command_line_wins_over_a_config_file(tmp_path):
    settings = textwrap.dedent("""
        model: saved
        port: 1
        max_model_len: 8k
        served-model-name: [a, b]
        enable-prefix-caching: false
        enforce-eager: true
        json-logs: false
        trust-remote-code: true
        speculation: off
        default-chat-template-kwargs: {enable_thinking: false}
    """)
    (tmp_path / "c.yaml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    same = """--max-model-len 8000 --no-enable-prefix-caching --enforce-eager --speculation off
        --default-chat-template-kwargs.enable_thinking false"""
    assert parse(f"--config {tmp_path}/c.yaml") == parse(f"saved --port 1 --served-model-name a b {same}")
    given = "m --port 2 --served-model-name c"
    assert parse(f"{given} --config {tmp_path}/c.yaml") == parse(f"{given} {same}")


def listed(line):
    given = parse(line)
    choice = ModelChoice.of(given["model"], **{field.name: given[field.name] for field in FLAG_FIELDS})
    lists = (given[name] or () for name in ("more_models", "models", "served_model_name"))
    return [(*one.names, one.choice) for one in model_list(choice, *lists)]


def test_flags_hold_for_every_model_unless_they_suit_only_one():
    assert listed("a b --dtype half --revision r --served-model-name x y") == [
        ("x", "y", ModelChoice.of("a", dtype="float16", revision="r")),
        ("b", ModelChoice.of("b", dtype="float16")),
    ]


def test_a_config_file_gives_each_model_its_name_and_flags(tmp_path):
    own = {
        "model": "a",
        "name": "small",
        "quantization": "int4",
        "max_model_len": "1k",
        "trust-remote-code": True,
    }
    (tmp_path / "c").write_text(yaml.dump({"max-model-len": "8k", "models": ["a", own]}))
    assert listed(f"--config {tmp_path}/c --api-key k l") == [
        ("a", ModelChoice.of("a", max_model_len=8000)),
        ("small", ModelChoice.of("a", max_model_len=1000, quantization="int4")),
    ]


@pytest.mark.parametrize(
    ("line", "cause"), [("", "name a model"), ("a a", "two models"), ("--api-key k a b", "before")]
)
def test_a_list_of_models_that_is_unclear_is_refused(line, cause):
    with pytest.raises(typer.BadParameter, match=cause):
        listed(line)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"tailrace {metadata.version('tailrace')}\n"
