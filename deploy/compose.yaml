# docker compose -f deploy/compose.yaml up                             on CPUs
# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up  on an NVIDIA GPU
#
# Without TAILRACE_API_KEY, each start makes a key and prints it: docker compose logs tailrace
name: tailrace

services:
  tailrace:
    build:
      context: ..
      target: cpu
    image: tailrace:cpu
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    environment: [HF_TOKEN, TAILRACE_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache/models", "kernels:/cache/kernels"]
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro", "metrics:/prometheus"]
    restart: unless-stopped

volumes:
  models:
  kernels:
  metrics:
