# docker build -t tailrace .                     for NVIDIA GPUs
# docker build -t tailrace:cpu --target cpu .    for CPUs
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS builder
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
RUN python3 -m venv /opt/venv

# torch comes ahead of the source, so that a change of code does not download it again.
FROM builder AS cpu-builder
# uv knows where the small CPU build is; pip alone would fetch the CUDA one.
ARG INSTALL_TORCH="uv pip install --no-cache --torch-backend=cpu"
RUN pip install "uv==0.14.*" && ${INSTALL_TORCH} --constraint constraints.txt torch && pip uninstall -y uv
COPY . .
RUN pip install --constraint constraints.txt .

# The default torch wheel brings Triton and the CUDA libraries; only the driver comes from the host.
FROM builder AS cuda-builder
RUN pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt .

FROM ${BASE} AS runtime
# Any UID can write the caches. USER stands in for the entry that it lacks in /etc/passwd.
RUN install -d -m 1777 /cache/models /cache/kernels
ENV PATH=/opt/venv/bin:$PATH \
    USER=tailrace \
    HOME=/cache/kernels \
    HF_HOME=/cache/models \
    NUMBA_CACHE_DIR=/cache/kernels/numba \
    TRITON_CACHE_DIR=/cache/kernels/triton
VOLUME ["/cache/models", "/cache/kernels"]
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tailrace", "serve", "--host", "0.0.0.0", "--require-api-key"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]

FROM runtime AS cpu
COPY --from=cpu-builder /opt/venv /opt/venv
USER 10001:10001

FROM runtime AS cuda
# Triton compiles its launchers with the C compiler at run time.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-builder /opt/venv /opt/venv
USER 10001:10001
