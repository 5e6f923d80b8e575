"""Activations, biases, softmax and losses, with their gradient ops."""

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, tfops, torch
from torch_tfops.convert._table.checks import in_range
from torch_tfops.convert._table.registry import binary, op, unary

unary(Relu=tfops.relu, Relu6=tfops.relu6, Elu=functional.elu, Selu=tfops.selu)
unary(Sigmoid=torch.sigmoid, Tanh=torch.tanh, Softplus=tfops.softplus, Softsign=tfops.softsign)
unary(_Silu=functional.silu, _Gelu=functional.gelu, _HardSwish=functional.hardswish)
binary(Tensor, ReluGrad=tfops.relu_grad, Relu6Grad=tfops.relu6_grad, EluGrad=tfops.elu_grad)
binary(Tensor, SeluGrad=tfops.selu_grad, SigmoidGrad=tfops.sigmoid_grad, TanhGrad=tfops.tanh_grad)
binary(Tensor, SoftplusGrad=tfops.softplus_grad, SoftsignGrad=tfops.softsign_grad)


@op("_ReluInPlace")
@helper
def relu_(x: Tensor) -> Tensor:
    """May overwrite `x`."""
    return tfops.relu(x) if torch.is_grad_enabled() else x.relu_()


@op("LeakyRelu")
def leaky_relu(features: Tensor, *, alpha: float) -> Tensor:
    return functional.leaky_relu(features, alpha)


@op("LeakyReluGrad")
def leaky_relu_grad(gradients: Tensor, features: Tensor, *, alpha: float) -> Tensor:
    return tfops.leaky_relu_grad(gradients, features, alpha)


@op("BiasAdd", "BiasAddV1")
def bias_add(value: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return value + (bias if data_format == "NHWC" else bias.reshape([-1] + [1] * (value.ndim - 2)))


@op("BiasAddGrad")
def bias_add_grad(out_backprop: Tensor, *, data_format: str) -> Tensor:
    return tfops.bias_add_grad(out_backprop, data_format)


@op("Softmax")
def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


@op("LogSoftmax")
def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


@op("SoftmaxCrossEntropyWithLogits")
@helper
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient, which TensorFlow takes as if each row of labels summed to 1."""
    logs, total = logits.log_softmax(-1), logits.logsumexp(-1)
    total = torch.where(total.isinf(), 0, total)  # as for no classes
    correction = (1 - labels.detach().sum(-1)) * (total - total.detach())
    return correction - (labels * logs).sum(-1), logs.exp() - labels


@op("SparseSoftmaxCrossEntropyWithLogits")
@helper
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logs, chosen = logits.log_softmax(-1), in_range(labels.long(), logits.shape[-1]).unsqueeze(-1)
    is_label = chosen == torch.arange(logits.shape[-1], device=logits.device)
    return -logs.gather(-1, chosen).squeeze(-1), logs.exp() - is_label.to(logs.dtype)


@op("L2Loss")
def l2_loss(t: Tensor) -> Tensor:
    return t.square().sum() / 2
