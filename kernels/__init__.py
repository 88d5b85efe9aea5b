"""Operations with a plain PyTorch reference and Triton kernels. Nothing here knows of detectors."""

from .dct_pool import dct_pool
from .group_norm import group_norm_relu
from .haar import haar_merge, haar_split
from .nms import Kept, nms
from .runtime import HAS_TRITON, Backend, backend
from .window_attention import window_attention

__all__ = [
    "HAS_TRITON",
    "Backend",
    "Kept",
    "backend",
    "dct_pool",
    "group_norm_relu",
    "haar_merge",
    "haar_split",
    "nms",
    "window_attention",
]
