"""A generating model, bound to its caches and its static inputs. Each rank has one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from tailrace.kernels.interface import Batch
from tailrace.models.model import Model
from tailrace.models.stack import Caches
from tailrace.server.engine.inputs import Inputs
from tailrace.server.engine.recordings import Recordings
from tailrace.server.scheduler.layout import Layout

LOGIT_ROWS = 256  # the head takes this many rows at once, or one per sequence if that is more

Logits = Callable[[slice], Tensor]  # of up to `logit_rows` of a step's outputs


class Executor:
    def __init__(self, model: Model, caches: Caches, layout: Layout, staged: bool):
        self.model, self.caches, self.layout, self.kernels = model, caches, layout, model.kernels
        self.logit_rows = min(max(LOGIT_ROWS, layout.max_sequences), layout.step_tokens)
        self.inputs = Inputs(layout, self.kernels.device, staged)
        self.decoder = Recordings(self.kernels, self.inputs, self._logits, self.logit_rows)
        self.encoder: Recordings | None = None
        if model.spec.encoder:
            # The scheduler lets the last of a step's prompts overdraw its budget.
            roomy = replace(layout, step_tokens=layout.step_tokens + layout.max_model_len)
            inputs = Inputs(roomy, self.kernels.device, staged)
            self.encoder = Recordings(self.kernels, inputs, partial(model.encode, caches=caches), 0)

    def record(self) -> None:
        self.decoder.record(self.layout.step_tokens)
        if self.encoder:
            self.encoder.record(self.layout.max_model_len)

    def forward(self) -> Logits:
        """Runs the batch that the inputs hold. The logits are valid until the next call."""
        if self.inputs.outputs <= self.logit_rows:
            return self.decoder.run().__getitem__
        # Only scoring prompts takes this many, whose logits would not fit in memory at once.
        hidden = self.model.forward(self.inputs.live_batch(), self.caches)
        return lambda outputs: self.model.logits(hidden[outputs])

    def _logits(self, batch: Batch) -> Tensor:
        return self.model.logits(self.model.forward(batch, self.caches))
