"""Closes a thought that has used up its budget."""

from typing import NamedTuple

from tailrace.server.messages import ReasoningBudget


class Place(NamedTuple):
    length: int | None  # of the thought, once it has been opened
    recent: tuple[int, ...] = ()  # the latest tokens, as many as the awaited marker has
    closed: bool = False


class Thought:
    def __init__(self, budget: ReasoningBudget, prompt_length: int):
        self.budget = budget
        self.seen = prompt_length
        self.place = Place(None if budget.start else 0)

    def forced_token(self, tokens: list[int], drafts: list[int]) -> int | None:
        """What must follow the tokens and then the drafts."""
        self.place, self.seen = self._after(self.place, tokens[self.seen :]), len(tokens)
        length, recent, closed = self._after(self.place, drafts)
        if closed or length is None or length < self.budget.tokens:
            return None
        end = self.budget.end
        begun = next((count for count in range(len(end) - 1, 0, -1) if recent[-count:] == end[:count]), 0)
        return end[begun]

    def _after(self, place: Place, tokens: list[int]) -> Place:
        _, start, end = self.budget
        for token in tokens:
            if place.closed:
                break
            if place.length is None:
                recent = (*place.recent, token)[-len(start) :]
                place = Place(0) if recent == start else Place(None, recent)
            else:
                recent = (*place.recent, token)[-len(end) :]
                place = Place(place.length + 1, recent, recent == end)
        return place
