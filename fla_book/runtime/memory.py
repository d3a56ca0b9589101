"""Tells running out of memory from other failures."""

import torch

# Only the GPU's caching allocator raises `OutOfMemoryError`. The others raise a plain `RuntimeError`.
SIGNS = ("DefaultCPUAllocator", "std::bad_alloc", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)
