services:
  tailrace:
    build:
      target: cuda
    image: tailrace:latest
    gpus: all
    shm_size: 1gb  # tensor-parallel ranks talk through shared memory
