"""Compiles each grammar once for all of a tenant's sequences, as far as the tenant's memory allows."""

from collections import defaultdict
from concurrent.futures import Future

from llguidance import LLTokenizer
from transformers import AutoTokenizer

from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.grammar import Grammar, GrammarState, Quota, Verdict

Waiting = dict[RequestState, None]  # in order of arrival


def guidance_tokenizer(folder: str, vocab_size: int) -> LLTokenizer:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    return LLTokenizer(backend.to_str(), max(vocab_size, len(tokenizer)), tokenizer.eos_token_id)


class GrammarCompiler:
    def __init__(self, folder: str, vocab_size: int):
        """Reads the tokenizer now, since llguidance holds the GIL for up to seconds while it does."""
        self.tokenizer: LLTokenizer | None = None
        self.problem = ""
        try:
            self.tokenizer = guidance_tokenizer(folder, vocab_size)
        except Exception as error:  # tokenizers raises plain Exceptions; only grammars need it
            self.problem = f"the tokenizer does not support it: {error}"
        self.quotas: dict[int, Quota] = defaultdict(Quota)
        self.waiting: dict[int, dict[str, Waiting]] = defaultdict(dict)  # by tenant and source

    @property
    def jobs(self) -> list[Future[Verdict]]:
        return [
            grammar.compiled
            for tenant, waiting in self.waiting.items()
            for source, grammar in self.quotas[tenant].grammars.items()
            if source in waiting
        ]

    def add(self, state: RequestState, source: str) -> None:
        self.waiting[state.request.tenant].setdefault(source, {})[state] = None

    def remove(self, state: RequestState, source: str) -> None:
        tenant = state.request.tenant
        waiting, grammars = self.waiting[tenant], self.quotas[tenant].grammars
        if source in waiting:
            waiting[source].pop(state, None)
            if not waiting[source]:
                del waiting[source]
        if grammar := grammars.get(source):
            grammar.users.discard(state.request.id)
            if not grammar.users and source not in waiting:
                grammars.pop(source).close()

    def take_compiled(self) -> list[tuple[RequestState, str | None]]:
        """The sequences that have got their grammar since the last call, or an error."""
        taken: list[tuple[RequestState, str | None]] = []
        for tenant, waiting in list(self.waiting.items()):
            if self.tokenizer is None:
                taken += [(state, self.problem) for states in waiting.values() for state in states]
                continue
            quota = self.quotas[tenant]
            self._start(self.tokenizer, quota, waiting)
            for source, grammar in quota.grammars.items():
                if source in waiting and grammar.compiled.done():
                    verdict = grammar.compiled.result()
                    for state in waiting.pop(source):
                        grammar.users.add(state.request.id)
                        state.grammar = GrammarState(grammar, state.request.stop_token_ids, verdict.mask)
                        taken.append((state, verdict.error))
            if not waiting:
                del self.waiting[tenant]
        return taken

    def _start(self, tokenizer: LLTokenizer, quota: Quota, waiting: dict[str, Waiting]) -> None:
        free = quota.free_bytes
        for source, states in waiting.items():
            if source not in quota.grammars:
                size = next(iter(states)).request.grammar_memory
                if size >= free and quota.grammars:
                    return
                grammar = quota.grammars[source] = Grammar(tokenizer, source, size, quota)
                free -= grammar.memory
