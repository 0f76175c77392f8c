"""Use a lake with PyTorch: `Dataset` gives training batches, and `Writer` and `Reader` keep distributed checkpoints."""

from ndlake.torch._dataset import Dataset
from ndlake.torch._reader import Reader
from ndlake.torch._writer import Writer

__all__ = ["Dataset", "Reader", "Writer"]
