"""Patterns that classify GPU errors by their text, which is all that a subprocess leaves."""

from __future__ import annotations

import re

ABOUT_A_GPU = re.compile(r"cuda|cudnn|cublas|nccl|nvidia|nvml|\bGPU|\b(ECC|HIP)\b", re.IGNORECASE)
OUT_OF_MEMORY = re.compile(
    r"(?i:\b(CUDA|HIP)\]?( driver| runtime)?( error| failure)?[ :'()\d]+out of memory)"
    r"|torch\.(cuda\.)?OutOfMemoryError|_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|RESOURCE_EXHAUSTED: Out of memory"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED"  # torch's out-of-memory error on MIG
)
BUSY = re.compile(r"busy or unavailable")
"""The error when another process holds a GPU that is in exclusive-process mode."""
HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE"
    r"|fallen off the bus|GPU is lost"
)
"""Hardware faults. No program causes these, and the faulty GPU may still pass a probe."""
FROM_A_GPU = re.compile(f"CUDA error|{OUT_OF_MEMORY.pattern}|{HARDWARE.pattern}")
SOFTWARE = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|driver .*(too old|is insufficient)"
    r"|unsupported display driver"
)
"""Errors for which the node's torch build or driver is at fault, and not a GPU."""


def line_with(pattern: re.Pattern[str], text: str) -> str | None:
    """The last line that matches. In a traceback, an earlier one may be a line of source."""
    lines = (line.strip()[:300] for line in reversed(text.splitlines()) if pattern.search(line))
    return next(lines, None)
