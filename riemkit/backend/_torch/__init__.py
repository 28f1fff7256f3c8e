"""The PyTorch backend."""

from riemkit.backend._torch._native import Native

__all__ = ["Native"]
