"""All that the engine keeps for one request."""

import struct
from functools import cached_property
from hashlib import blake2b

from tailrace.server.engine.sampling.grammar import Grammar
from tailrace.server.engine.sampling.penalties import Penalties, penalizes
from tailrace.server.engine.speculation.lookup import Lookup
from tailrace.server.messages import Delta, FinishReason, Logprobs, Request
from tailrace.server.scheduler.sequence import Sequence

WORD = 2**64 - 1


class RequestState(Sequence):
    def __init__(self, request: Request, vocab_size: int):
        super().__init__(request)
        sampling = request.sampling
        self.max_length = len(request.prompt) + request.max_tokens
        self.stops = frozenset(request.stop_token_ids)
        # In the order of SamplingBatch, and ready to be joined with those of the other rows.
        top_k, limit = min(sampling.top_k, vocab_size), min(request.token_limit or vocab_size, vocab_size)
        self.settings = struct.pack(
            "fiffi", sampling.temperature, top_k, sampling.top_p, sampling.min_p, limit
        )
        stream = blake2b(b"%d %d" % (sampling.seed, request.choice), digest_size=8)
        self.noise_stream = int.from_bytes(stream.digest())
        self.grammar: Grammar | None = None
        self.lookup: Lookup | None = None
        # Whether a token can be sampled only once the host has seen the one before it.
        self.reads_output = request.grammar is not None or penalizes(sampling)
        self.sampled_row = 0  # where the step in flight leaves this request's token
        self.prompt_logprobs: list[Logprobs] = []
        self.reported = self.closed = False

    @cached_property
    def penalties(self) -> Penalties | None:
        """Made at the first token, so that a queue of long prompts costs the running streams nothing."""
        request = self.request
        bans = request.min_tokens and request.stop_token_ids
        return (
            Penalties(request) if bans or request.sampling.logit_bias or penalizes(request.sampling) else None
        )

    @property
    def takes_drafts(self) -> bool:
        return self.grammar is None or self.grammar.takes_drafts

    def noise_key(self, position: int) -> int:
        """SplitMix64, whose state is found from the position."""
        key = self.noise_stream + position * 0x9E3779B97F4A7C15 & WORD
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & WORD
        key = (key ^ key >> 27) * 0x94D049BB133111EB & WORD
        return key ^ key >> 31

    def accept(self, sampled: list[int], drafts: list[int]) -> tuple[list[int], FinishReason | None]:
        """A sampled token counts if all the drafts before it were what had been sampled."""
        room = self.max_length - len(self.tokens)
        for count, token in enumerate(sampled, 1):
            if token in self.stops and not (self.grammar and self.grammar.error):
                return sampled[:count], "stop"
            if self.grammar and self.grammar.consume(token):
                return (sampled[: count - 1], "error") if self.grammar.error else (sampled[:count], "stop")
            if count == room:
                return sampled[:count], "length"
            if count <= len(drafts) and token != drafts[count - 1]:
                return sampled[:count], None
        return sampled, None

    def delta(
        self, tokens: list[int], finish: FinishReason | None, logprobs: tuple[Logprobs, ...] = ()
    ) -> Delta:
        error = f"The grammar failed: {self.grammar.error}" if self.grammar and finish == "error" else None
        if self.reported:
            return Delta(self.request.id, tuple(tokens), finish, logprobs, error)
        self.reported = True
        first = tuple(self.prompt_logprobs), self.cached_tokens or 0, self.queue_seconds
        return Delta(self.request.id, tuple(tokens), finish, logprobs, error, *first)
