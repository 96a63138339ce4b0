"""All that the engine keeps for one request."""

import struct
from functools import cached_property
from hashlib import blake2b

from tailrace.server.engine.sampling.grammar import GrammarState
from tailrace.server.engine.sampling.penalties import Penalties, penalizes
from tailrace.server.engine.sampling.reasoning import Thought
from tailrace.server.engine.speculation.lookup import Lookup
from tailrace.server.messages import Delta, FinishReason, Logprobs, Request
from tailrace.server.scheduler.sequence import Sequence

WORD = 2**64 - 1


class RequestState(Sequence):
    def __init__(self, request: Request, vocab_size: int):
        super().__init__(request)
        sampling = request.sampling
        self.max_length = len(request.prompt) + request.max_tokens
        # In the order of SamplingBatch, and ready to be joined with those of the other rows.
        top_k, limit = min(sampling.top_k, vocab_size), min(request.token_limit or vocab_size, vocab_size)
        self.settings = struct.pack(
            "fiffi", sampling.temperature, top_k, sampling.top_p, sampling.min_p, limit
        )
        stream = blake2b(b"%d %d" % (sampling.seed, request.choice), digest_size=8)
        self.noise_stream = int.from_bytes(stream.digest())
        self.grammar: GrammarState | None = None
        self.thought = request.reasoning_budget and Thought(request.reasoning_budget, len(request.prompt))
        self.lookup: Lookup | None = None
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
    def was_late(self) -> bool:
        """Whether a recent mask was. Then no step is launched that counts on the next."""
        return bool(self.grammar and self.grammar.caution)

    @property
    def takes_drafts(self) -> bool:
        return not self.was_late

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
            if token in self.request.stop_token_ids:
                return sampled[:count], "stop"
            if count == room:
                return sampled[:count], "length"
            if count <= len(drafts) and token != drafts[count - 1]:
                return sampled[:count], None
        return sampled, None

    def delta(
        self, tokens: list[int], finish: FinishReason | None, logprobs: tuple[Logprobs, ...] = ()
    ) -> Delta:
        delta = Delta(self.request.id, tuple(tokens), finish, logprobs)
        if self.reported:
            return delta
        self.reported = True
        return delta._replace(
            prompt_logprobs=tuple(self.prompt_logprobs),
            cached_tokens=self.cached_tokens or 0,
            queue_seconds=self.queue_seconds,
        )
