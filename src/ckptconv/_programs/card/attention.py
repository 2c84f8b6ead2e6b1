"""Attention with dropout, where MPS's own kernel would refuse it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import internals


def by_the_formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """It takes the arguments of scaled_dot_product_attention."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        allowed = attn_mask
        attn_mask = torch.zeros_like(allowed, dtype=query.dtype).masked_fill(~allowed, -torch.inf)
    func = internals.attention_formula
    result: Tensor = func(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    return result
