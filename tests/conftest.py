import os

import torch

# Triton reads this as kernels are defined, so it has to come before any test module.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
