"""Compiles each grammar once for all of a tenant's sequences, as far as the tenant's memory allows."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLTokenizer

from tailrace.models.formats.gguf.settings import as_folder
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.grammar import Grammar, GrammarQuota, GrammarState
from tailrace.server.vocabulary import load_tokenizer

Waiting = dict[RequestState, None]  # in order of arrival


def guidance_tokenizer(path: str, vocab_size: int) -> LLTokenizer:
    with as_folder(path) as folder:
        tokenizer = load_tokenizer(folder)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    return LLTokenizer(backend.to_str(), max(vocab_size, len(tokenizer)), tokenizer.eos_token_id)


class GrammarCompiler:
    def __init__(self, path: str, vocab_size: int):
        """Starts on the tokenizer at once: reading it holds the GIL, which a busy server could not spare."""
        self.tokenizer = ThreadPoolExecutor(1).submit(guidance_tokenizer, path, vocab_size)
        self.quotas: dict[int, GrammarQuota] = defaultdict(GrammarQuota)
        self.waiting: dict[int, dict[str, Waiting]] = defaultdict(dict)  # by tenant and source

    @property
    def jobs(self) -> list[Future[Any]]:
        """What the waiting sequences wait for."""
        if self.waiting and not self.tokenizer.done():
            return [self.tokenizer]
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
        if not (self.waiting and self.tokenizer.done()):
            return []
        if error := self.tokenizer.exception():
            problem = f"the tokenizer does not support it: {error}"
            groups = [states for waiting in self.waiting.values() for states in waiting.values()]
            return [(state, problem) for states in groups for state in states]
        taken = []
        for tenant, waiting in list(self.waiting.items()):
            quota = self.quotas[tenant]
            self._start(quota, waiting)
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

    def _start(self, quota: GrammarQuota, waiting: dict[str, Waiting]) -> None:
        free = quota.free_bytes
        for source, states in waiting.items():
            if source not in quota.grammars:
                size = next(iter(states)).request.grammar_memory
                if size >= free and quota.grammars:
                    return
                grammar = quota.grammars[source] = Grammar(self.tokenizer.result(), source, size, quota)
                free -= grammar.memory
