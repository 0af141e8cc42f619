"""The PyTorch engines: native architectures on unpadded tokens, and any other through transformers."""

import torch

if torch.__version__ < "2.11":  # It compares as a version. The core install sets no lower bound.
    raise ModuleNotFoundError(f"PyTorch {torch.__version__} is too old", name="PyTorch 2.11 or later")
