"""CPU versions of the operators that torch has only for CUDA, or that take other arguments there."""

import torch

aten = torch.ops.aten
_attend = aten._scaled_dot_product_flash_attention_for_cpu
_attend_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


def _no_seed(dropout):
    assert not dropout, "dropout in attention is not simulated"
    return torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, sums = _attend(query, key, value, 0.0, is_causal, scale=scale)
    return output, sums, None, None, query.shape[2], key.shape[2], *_no_seed(dropout), torch.empty(0)


def _flash_backward(gradient, query, key, value, output, sums, *rest, scale=None):
    is_causal = rest[5]
    return _attend_backward(gradient, query, key, value, output, sums, 0.0, is_causal, scale=scale)


def _cudnn(query, key, value, bias, wants_sums, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, sums = _attend(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    return output, sums[..., None], None, None, query.shape[2], key.shape[2], *_no_seed(dropout), torch.empty(0)


def _cudnn_backward(gradient, query, key, value, output, sums, seed, offset, bias, *rest, scale=None):
    is_causal = rest[-1]
    tensors = (gradient, query, key, value, output, sums[..., 0])
    return _attend_backward(*tensors, 0.0, is_causal, attn_mask=bias, scale=scale)


def _efficient(query, key, value, bias, wants_sums, dropout=0.0, is_causal=False, *, scale=None):
    return *_attend(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale), *_no_seed(dropout)


def _efficient_backward(gradient, query, key, value, bias, output, sums, *rest, scale=None):
    _, _, _, wanted, *is_causal = rest
    assert not wanted[3], "the gradient of an attention bias is not simulated"
    tensors = (gradient, query, key, value, output, sums)
    return *_attend_backward(*tensors, 0.0, any(is_causal), attn_mask=bias, scale=scale), None


CUDA_ONLY = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten.histc.default: lambda values, *args: torch.histc(values.double(), *args).to(values.dtype),
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
}
