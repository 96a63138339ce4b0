"""Replicas on Ray Serve: `serve run tailrace.server.cluster:build model=MODEL replicas=2`."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from tailrace.server.cluster.gateway import Gateway
from tailrace.server.cluster.replica import Replica
from tailrace.server.service.choice import FLAG_FIELDS, ModelChoice

GATEWAY_REQUESTS = 4096  # open at once, for each gateway


class DeploymentArguments(BaseModel):
    """Any further argument is a flag of the model or engine."""

    model_config = ConfigDict(extra="allow")

    model: str
    served_model_name: str | None = None
    replicas: int = Field(2, ge=1)
    gateways: int = Field(1, ge=1)
    cpus: float = Field(1, ge=0)  # reserved for each replica
    gpus: float = Field(0, ge=0)


def build(arguments: DeploymentArguments) -> Any:
    given = arguments.model_extra or {}
    kinds: dict[str, Any] = {field.name: field.type for field in FLAG_FIELDS}
    if unknown := given.keys() - kinds.keys():
        raise ValueError(f"Unknown arguments: {', '.join(sorted(unknown))}.")
    flags = {name: TypeAdapter(kinds[name]).validate_python(value) for name, value in given.items()}
    choice = ModelChoice.of(arguments.model, **flags)
    replicas = serve.deployment(
        Replica,
        num_replicas=arguments.replicas,
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": arguments.gpus},
        # A replica with a full batch passes requests on to its neighbour on the ring.
        max_ongoing_requests=choice.config.max_num_seqs,
        request_router_config=RequestRouterConfig(request_router_class=ConsistentHashRouter),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=25,
        logging_config={"enable_access_log": False},
    ).bind(
        choice,
        arguments.served_model_name or arguments.model,
        os.environ.get("TAILRACE_API_KEY", "").split(),
    )
    return serve.deployment(
        serve.ingress()(Gateway),
        num_replicas=arguments.gateways,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=GATEWAY_REQUESTS,
        logging_config={"enable_access_log": False},  # a path is the client's own text
    ).bind(replicas)
