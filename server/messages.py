"""The plain, immutable types that cross between the front end and the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:  # the command line's help must not wait for it
    import numpy as np

FinishReason = Literal["stop", "length", "error"]
Task = Literal["generate", "embed", "classify"]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """What to load and how to run it. None lets the engine choose."""

    model: str  # a local folder that holds the config and the weights
    tokenizer: str | None = None  # a local folder, read only to compile grammars; the model's by default
    backend: Literal["auto", "cpu", "triton", "reference"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["int8", "int4"] | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    fill_kv_cache: bool | None = None  # finished requests keep their pages until the cache is full
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    tensor_parallel_size: int = 1
    enable_prefix_caching: bool = True
    prompt_cache_dir: str | None = None  # keeps the prefix cache on disk too
    prompt_cache_bytes: int | None = None  # of that folder, for all the engines that share it
    enforce_eager: bool = False
    speculation: Literal["auto", "ngram", "off"] = "auto"  # "ngram" keeps no draft model
    load_format: Literal["auto", "dummy"] = "auto"  # "dummy" makes random weights, for benchmarks
    hf_overrides: dict[str, Any] | None = None  # laid over config.json
    adapters: tuple[tuple[str, str], ...] = ()  # each one's name and local folder

    def fills_kv_cache(self, device: str) -> bool:
        """A CPU's memory is taken only as it is touched. A size that the user gave is there to be used."""
        usual = device != "cpu" or self.kv_cache_memory_bytes is not None
        return usual if self.fill_kv_cache is None else self.fill_kv_cache


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick tokens. Every default leaves the model's distribution as it is."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output
    presence_penalty: float = 0.0  # over output
    frequency_penalty: float = 0.0  # over output
    penalty_window: int | None = None  # those three see only the last so many tokens
    no_repeat_ngram_size: int = 0  # no run of this many tokens comes twice in prompt and output; 0 is off
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0  # the front end draws one for unseeded requests


class ReasoningBudget(NamedTuple):
    """Once a thought is `tokens` long, the engine closes it."""

    tokens: int
    start: tuple[int, ...]  # opens the thought; empty if the prompt has opened it
    end: tuple[int, ...]  # closes it; not empty


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate, already validated. A request with `n` choices is `n` of these."""

    id: int
    prompt: tuple[int, ...]  # not empty; len(prompt) + max_tokens <= max_model_len
    max_tokens: int  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    choice: int = 0  # enters the sampling noise beside the seed
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # holds the EOS ids too, unless they are ignored
    token_limit: int | None = None  # ids from here up pad the vocabulary and are never sampled
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    score_prompt: bool = False  # report `logprobs` for the prompt too
    grammar: str | None = None  # an llguidance grammar that is known to compile
    grammar_memory: int = 0  # the bytes that compiling it takes
    reasoning_budget: ReasoningBudget | None = None
    prediction: tuple[int, ...] = ()  # likely output, used for drafts
    cache_salt: bytes = b""  # only requests with equal salts share cached pages
    adapter: int = 0  # which of the config's, counted from 1; 0 is the base
    tenant: int = 0  # tenants share the engine fairly
    # What an encoder-decoder reads: 1 to max_model_len tokens. `prompt` is then Ready's `decoder_prompt`.
    encoder_prompt: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class PoolRequest:
    """One or more texts to embed or classify, already validated. Its id is unlike any open request's."""

    id: int
    tokens: "np.ndarray"  # int32: all the texts end to end, with their special tokens
    lengths: "np.ndarray"  # int32 [texts]: each from 1 to max_model_len
    token_types: "np.ndarray | None" = None  # int32, one per token; None is all zeros
    prompt_length: int = 0  # each text begins with an instruction this long, which some models do not pool
    tenant: int = 0


@dataclass(frozen=True, slots=True)
class Abort:
    """Drops requests without a last delta. Unknown ids are ignored."""

    ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class CoreShare:
    """So many engines are busy on this machine's cores, this one included."""

    engines: int


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one position, before penalties, temperature and filters."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first


class Delta(NamedTuple):
    """What one step added to one request."""

    id: int
    tokens: tuple[int, ...]  # a stop token is included, as the last
    finish: FinishReason | None = None
    logprobs: tuple[Logprobs, ...] = ()  # one per token, if asked for
    error: str | None = None
    # The rest is set on a request's first delta only.
    prompt_logprobs: tuple[Logprobs, ...] = ()  # for prompt[1:]
    cached_tokens: int = 0
    queue_seconds: float = 0.0


class Pooled(NamedTuple):
    """The one answer to a PoolRequest."""

    id: int
    vectors: "np.ndarray"  # float32 [texts, output_size], in the request's order: embeddings, or logits
    queue_seconds: float = 0.0


class Stats(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # share of pages that requests hold
    # Totals since start-up; all but the first count tokens.
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    drafted: int = 0
    accepted: int = 0


class Update(NamedTuple):
    """Sent after every step, and after aborts that leave nothing to step."""

    deltas: list[Delta]
    stats: Stats
    pooled: tuple[Pooled, ...] = ()


@dataclass(frozen=True, slots=True)
class Progress:
    """How far start-up has come."""

    stage: str
    fraction: float


@dataclass(frozen=True, slots=True)
class Ready:
    """The engine is warm. Requests are validated against these limits."""

    max_model_len: int
    vocab_size: int
    page_size: int
    cache_pages: int
    description: str  # device, back end and precision, for the log
    task: Task = "generate"
    output_size: int = 0  # of an embedding, or the number of a classifier's labels
    normalized: bool = False  # embeddings have length 1
    decoder_prompt: tuple[int, ...] = ()  # how each output of an encoder-decoder begins; empty for the others


@dataclass(frozen=True, slots=True)
class Needs:
    """What a model will be and take, known before it is loaded. Sizes are on one device."""

    task: Task
    max_model_len: int
    device: str  # "cpu" or "cuda"
    free_bytes: int  # of that device, now
    fixed_bytes: int  # the weights, the process and its steps
    draft_bytes: int  # which it can do without
    least_cache_bytes: int
    context_bytes: int  # of cache, for one sequence of max_model_len


class EngineError(Exception):
    """The engine could not start, or has died. The message is one sentence for the user."""
