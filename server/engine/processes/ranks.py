"""Tensor parallelism. Rank 0 schedules and samples; the others run the same batch on their shards."""

import os
import pickle
from multiprocessing.connection import Connection

import torch
from torch import Tensor, distributed

from tailrace.models.sharding import Shard
from tailrace.server.engine.inputs import Inputs, Span
from tailrace.server.engine.processes.child import Assignment


class Ranks:
    def __init__(self, assignment: Assignment, connections: list[Connection]):
        """Rank 0 has a connection to each of the others, and they have one to it."""
        self.rank, self.rendezvous = assignment.rank, assignment.rendezvous
        self.size = assignment.config.tensor_parallel_size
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

    def announce(self, spans: list[Span], tokens: Tensor | None) -> None:
        """`tokens` are given if the spans lack some, which only this rank's device knows yet."""
        if self.connections:
            message = pickle.dumps((spans, tokens is not None))
            for connection in self.connections:
                connection.send_bytes(message)
            if tokens is not None:
                distributed.broadcast(tokens, 0)

    def follow(self, inputs: Inputs) -> None:
        spans, lacks_tokens = self.connections[0].recv()
        inputs.fill(spans)
        if lacks_tokens:
            distributed.broadcast(inputs.tokens, 0)
