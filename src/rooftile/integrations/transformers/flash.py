"""Checks for a model that was loaded with FlashAttention, which does not always follow transformers' masks.

FlashAttention gives zeros at padded positions, closes up the holes in a row, takes its window from the attention
module, and finds the documents in its own way. Our attention runs only where none of that affects the result.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers.masks import Mask
from rooftile.layer.arrays import np
from rooftile.layer.survey import Survey
from rooftile.runtime import library


def is_flash(implementation: str | None) -> bool:
    names = "flash_attention_", "kernels-community/flash-attn", "kernels-community/vllm-flash-attn"
    return (implementation or "").startswith(names)


def why_not_with_padding(survey: Survey | None, padding_is_read: bool, has_window: bool) -> str | None:
    if survey is None or padding_is_read:
        return "FlashAttention gives zeros at the padding, whose results may be read"
    present, begun = survey.present, np.logical_or.accumulate(survey.present, 1)
    if survey.labelled is not None and (survey.labelled & begun & ~present).any():
        return "FlashAttention gives zeros at the padding, which has labels"
    has_holes = (present[:, 1:] & ~present[:, :-1] & begun[:, :-1]).any()
    return "FlashAttention's window does not count the holes in a row" if has_window and has_holes else None


def why_not_without_padding(arguments: dict[str, Any], shape: tuple[int, int], documents: Tensor | None) -> str | None:
    """Say if FlashAttention would find other documents than the mask does.

    `documents` has the mask's number for each token's document.
    """
    offsets, positions = arguments.get("cu_seq_lens_q"), arguments.get("position_ids")
    starts = torch.zeros(shape, dtype=torch.bool, device="cpu")
    if documents is not None:
        starts[:, 1:] = documents.diff(dim=1) != 0
    starts[:, 0] = True
    found = starts.flatten().nonzero()[:, 0].tolist()
    if offsets is not None:
        same = offsets.tolist() == [*found, starts.numel()]
    elif shape[0] > 1 or positions is None:
        same = documents is None
    else:
        same = positions.dim() == 2 and (positions[0] == positions.min()).nonzero()[:, 0].tolist() == found
    return None if same else "FlashAttention finds other documents than the mask has"


def why_not(attention: Module, like: Tensor, mask: Mask | None, options: dict[str, Any], name: str) -> str | None:
    """Say why FlashAttention of this name would not follow the mask, given these options."""
    if options.get("s_aux") is not None and "vllm" not in name:
        return "FlashAttention leaves its sinks out"
    if library.autocast_dtype(like) == torch.float32 and any(x.dtype != like.dtype for x in attention.parameters()):
        return "FlashAttention casts its inputs to the weights' dtype"
    if mask is None:
        return None
    length, window = math.inf if mask.cache is not None else mask.layout.shape[1], options.get("sliding_window")
    if not isinstance(window, int | None) or min(window or length, length) != min(mask.window or length, length):
        return "FlashAttention is given another window than the mask has"
    if mask.call.has_documents and options.get("position_ids") is None and options.get("cu_seq_lens_q") is None:
        return "FlashAttention is not told of its documents"
    return None
