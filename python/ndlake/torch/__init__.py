"""PyTorch: distributed checkpoints, and batches for training."""

from ndlake.torch._dataset import Dataset
from ndlake.torch._reader import Reader
from ndlake.torch._writer import Writer

__all__ = ["Dataset", "Reader", "Writer"]
