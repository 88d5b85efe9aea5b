"""These tests use the GPU where there is one, and else Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh tensors start as NaN, so an element that a kernel leaves unwritten fails its test."""
    empty = torch.empty

    def filled(*arguments, **options):
        x = empty(*arguments, **options)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch, "empty", filled)
