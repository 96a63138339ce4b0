"""Predicts how long a step takes, from the steps so far."""

from math import hypot

from tailrace.server.scheduler.sequence import Chunk, S

LEARNING_RATE = 0.25
OUTLIER = 2.0  # one step counts as at most this many times slower or faster than predicted


class StepCosts:
    """A rounded roofline: streaming the weights sets a floor, and beyond it time grows with work.

    Work is counted in rows through the linear layers. Attending to `context_per_row` tokens adds one.
    """

    def __init__(self, context_per_row: float, floor_seconds: float = 0.01, row_seconds: float = 0.001):
        self.context_per_row = context_per_row
        self.floor_seconds = floor_seconds
        self.row_seconds = row_seconds

    def row_work(self, context: float) -> float:
        return 1 + context / self.context_per_row

    def work(self, chunks: list[Chunk[S]]) -> float:
        rows = sum([chunk.end - chunk.start for chunk in chunks])
        rows += sum([len(chunk.sequence.request.encoder_prompt) for chunk in chunks if chunk.encodes])
        attended = sum([chunk.end * chunk.end - chunk.start * chunk.start for chunk in chunks]) / 2
        return rows + attended / self.context_per_row

    def seconds(self, work: float) -> float:
        return hypot(self.floor_seconds, self.row_seconds * work)

    def observe(self, work: float, seconds: float) -> None:
        """Corrects each of the two terms by its share in the prediction."""
        predicted = self.seconds(work)
        correction = min(max(seconds / predicted, 1 / OUTLIER), OUTLIER) ** LEARNING_RATE
        floor_share = (self.floor_seconds / predicted) ** 2
        self.floor_seconds *= correction**floor_share
        self.row_seconds *= correction ** (1 - floor_share)
