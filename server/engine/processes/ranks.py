"""Tensor parallelism. Rank 0 schedules and samples; the others run the same batch on their shards."""

import os
import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor, distributed

from tailrace.models.sharding import Shard
from tailrace.server.engine.executor import Executor
from tailrace.server.engine.inputs import Span
from tailrace.server.engine.processes.child import Assignment


class Ranks:
    def __init__(self, assignment: Assignment | None = None, connections: Sequence[Connection] = ()):
        """Rank 0 has a connection to each of the others, and they have one to it. By default it is alone."""
        self.rank, self.rendezvous = (assignment.rank, assignment.rendezvous) if assignment else (0, "")
        self.size = assignment.config.tensor_parallel_size if assignment else 1
        self.connections = connections

    def join(self, device: torch.device) -> Shard | None:
        if self.size == 1:
            return None
        # All ranks are on this machine, so nothing listens beyond loopback.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.FileStore(self.rendezvous, self.size)
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        return Shard(self.rank, self.size, distributed.all_reduce)

    def least(self, value: int, device: torch.device) -> int:
        """What all ranks can agree on."""
        if self.size == 1:
            return value
        values = torch.tensor(value, device=device)
        distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)

    def announce(self, spans: list[Span], outputs: list[int] | None, tokens: Tensor | None = None) -> None:
        """A batch without outputs is the encoder's.

        `tokens` are given if the spans lack some, which only this rank's device knows yet.
        """
        if not self.connections:
            return
        # A table has room for the longest reply. Only the pages in use are sent, all in one array.
        pages = np.concatenate([span.table[:, : span.pages] for span in spans], axis=1)
        bare = [
            (span.tokens, span.start, span.rotary_offset, span.source_length, span.adapter) for span in spans
        ]
        message = pickle.dumps((bare, pages, outputs, tokens is not None))
        for connection in self.connections:
            connection.send_bytes(message)
        if tokens is not None:
            distributed.broadcast(tokens, 0)

    def follow(self, executor: Executor) -> None:
        """Runs the next batch that rank 0 announces."""
        bare, pages, outputs, lacks_tokens = self.connections[0].recv()
        spans = []
        for tokens, start, rotary_offset, source_length, adapter in bare:
            spans.append(Span(tokens, start, rotary_offset, pages, source_length, adapter))
            pages = pages[:, spans[-1].pages :]
        if outputs is None and executor.encoder:
            executor.encoder.inputs.fill(spans)
            executor.encoder.run()
            return
        executor.inputs.fill(spans, outputs)
        if lacks_tokens:
            distributed.broadcast(executor.inputs.tokens, 0)
        executor.forward()
