"""Operations with a plain PyTorch reference and Triton kernels. Nothing here knows of detectors."""

from .dct_pool import dct_pool
from .haar import haar_merge, haar_split
from .runtime import HAS_TRITON, Backend, backend
from .window_attention import window_attention

__all__ = ["HAS_TRITON", "Backend", "backend", "dct_pool", "haar_merge", "haar_split", "window_attention"]
