"""Linear and convolutional products whose backward pass reads another matrix than the forward one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from lightning_interventions.kernels.layers import on_kernels
from lightning_interventions.layers.kinds import Conv, LinearOrConv


def through_feedback(layer: LinearOrConv, feedback: Tensor, inputs: Tensor, output_size: Any = None) -> Tensor:
    """`layer(inputs)`, with the error sent back through `feedback`."""
    if (output := on_kernels(layer, inputs, feedback)) is not None:
        return output
    if isinstance(layer, nn.Linear):
        return _Product.apply(None, inputs, layer.weight, feedback, layer.bias)
    if inputs.dim() < layer.weight.dim():
        return through_feedback(layer, feedback, inputs.unsqueeze(0), output_size).squeeze(0)
    inputs, geometry = _geometry(layer, inputs, output_size)
    return _Product.apply(geometry, inputs, layer.weight, feedback, layer.bias)


def _geometry(layer: Conv, inputs: Tensor, output_size: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """The input, padded if the kernel cannot do that, and ATen's arguments from stride to groups."""
    conv: Any = layer
    padding, output_padding = conv.padding, conv.output_padding
    spans = [dilation * (size - 1) for dilation, size in zip(conv.dilation, conv.kernel_size, strict=True)]
    if isinstance(padding, str) or conv.padding_mode != "zeros":
        totals = spans if padding == "same" else [0] * len(spans) if padding == "valid" else [2 * p for p in padding]
        sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        inputs = functional.pad(inputs, sides, "constant" if conv.padding_mode == "zeros" else conv.padding_mode)
        padding = (0,) * len(spans)
    if output_size is not None:
        axes = zip(output_size[-len(spans) :], inputs.shape[2:], conv.stride, padding, spans, strict=True)
        output_padding = [
            wanted - ((size - 1) * stride - 2 * pad + span + 1) for wanted, size, stride, pad, span in axes
        ]
    return inputs, (conv.stride, padding, conv.dilation, conv.transposed, output_padding, conv.groups)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, geometry: Any, inputs: Tensor, weight: Tensor, feedback: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(inputs, feedback)
        if geometry is None:
            # Autograd forbids changing a custom function's view in place, as ReLU(inplace=True) would.
            return functional.linear(inputs, weight, bias).detach()
        return torch.convolution(inputs, weight, bias, *geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        # Under autocast the error is in the lower precision, and the saved tensors may not be.
        inputs, feedback = (tensor.to(error.dtype) for tensor in ctx.saved_tensors)
        _, for_inputs, for_weight, _, for_bias = ctx.needs_input_grad
        if ctx.geometry is None:
            rows = error.reshape(-1, error.shape[-1])
            sent = error @ feedback if for_inputs else None
            update = rows.T @ inputs.reshape(-1, inputs.shape[-1]) if for_weight else None
            bias = rows.sum(0) if for_bias else None
        else:
            sent, update, bias = torch.ops.aten.convolution_backward(
                error, inputs, feedback, [error.shape[1]], *ctx.geometry, [for_inputs, for_weight, for_bias]
            )
        # The feedback weight is an input all the same, since DDP waits for autograd to visit every parameter.
        return None, sent, update, None, bias
