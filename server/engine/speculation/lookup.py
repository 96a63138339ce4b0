"""Drafts that cost nothing: what followed the latest tokens in the prediction or in the context."""

from functools import lru_cache

from tailrace.server.messages import Request

NGRAM = 3
BREAK = -1  # ends the prediction
# The chance that the next token is right, by how many in a row have been. Every token refines it.
FIRST_ODDS = (0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9)
LEARNING_RATE = 1 / 32


@lru_cache(maxsize=4)  # so that the choices of a request share the result
def ngrams(tokens: tuple[int, ...], offset: int) -> dict[tuple[int, ...], int]:
    """The place after each n-gram's last occurrence."""
    runs = zip(*(tokens[shift:] for shift in range(NGRAM)), strict=False)
    return dict(zip(runs, range(offset + NGRAM, offset + len(tokens)), strict=False))


class Lookup:
    """A cursor follows earlier text for as long as the output repeats it."""

    def __init__(self, request: Request, odds: list[float]):
        self.odds = odds  # shared by all requests
        likely = request.prediction or request.encoder_prompt  # a summary quotes its source
        self.offset = len(likely) + 1
        self.text = [*likely, BREAK, *request.prompt]
        self.predicted = ngrams(likely, 0)
        self.prompted = ngrams(request.prompt, self.offset)
        self.seen: dict[tuple[int, ...], int] = {}
        self.cursor, self.streak = (0, len(odds) // 2) if request.prediction else (self._find(), 0)

    def propose(self, tokens: list[int], depth: int, least_chance: float) -> tuple[list[int], float]:
        """Drafts to follow the tokens, and how many of them are expected to be accepted."""
        for token in tokens[len(self.text) - self.offset :]:
            self._append(token)
        drafts: list[int] = []
        chance, expected = 1.0, 0.0
        while self.cursor is not None and len(drafts) < depth:
            chance *= self.odds[min(self.streak + len(drafts), len(self.odds) - 1)]
            place = self.cursor + len(drafts)
            token = self.text[place] if place < len(self.text) else drafts[place - len(self.text)]
            if chance < least_chance or token == BREAK:
                break
            drafts.append(token)
            expected += chance
        return drafts, expected

    def _append(self, token: int) -> None:
        text, cursor = self.text, self.cursor
        self.seen[tuple(text[-NGRAM:])] = len(text)
        text.append(token)
        if cursor is not None:
            right = text[cursor] == token
            self.odds[self.streak] += (right - self.odds[self.streak]) * LEARNING_RATE
            if right:
                self.cursor, self.streak = cursor + 1, min(self.streak + 1, len(self.odds) - 1)
                return
        self.cursor, self.streak = self._find(), 0

    def _find(self) -> int | None:
        ngram = tuple(self.text[-NGRAM:])
        return self.predicted.get(ngram) or self.seen.get(ngram) or self.prompted.get(ngram)
