"""Runs one call in both libraries, and compares values, dtypes and gradients."""

import numpy as np
import tensorflow as tf
import torch
from torch.testing import assert_close

from tests.helpers.op_table import gradients as our_gradients
from tests.helpers.op_table import is_differentiable, outputs, requiring_grad

HALVES = (torch.float16, torch.bfloat16)


def to_tensorflow(arg, widen=False):
    if not isinstance(arg, torch.Tensor):
        return arg
    if arg.dtype not in HALVES:
        return tf.constant(arg.detach().numpy())
    wide = tf.constant(arg.detach().float().numpy())
    return wide if widen else tf.cast(wide, str(arg.dtype).removeprefix("torch."))


def to_torch(tensor):
    dtype = getattr(torch, tensor.dtype.name)
    tensor = tf.convert_to_tensor(tensor)
    array = np.array(tf.cast(tensor, tf.float32) if dtype in HALVES else tensor)
    return torch.from_numpy(array).to(dtype)


def assert_matches_tensorflow(ours, theirs, args, gradients=True):
    args = requiring_grad(args)
    outs = outputs(ours(*args))
    direct = [to_torch(out) for out in outputs(theirs(*map(to_tensorflow, args)))]
    assert [(out.dtype, out.shape) for out in outs] == [(out.dtype, out.shape) for out in direct]
    if not any(out.requires_grad for out in outs):
        assert_close(outs, direct)
        return

    # TensorFlow rounds half types at every step and we round once, so ask it in float32.
    tf_args = [to_tensorflow(arg, widen=True) for arg in args]
    sources = [tf_arg for tf_arg, arg in zip(tf_args, args, strict=True) if is_differentiable(arg)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        tf_outs = outputs(theirs(*tf_args))
    for out, narrow, wide in zip(outs, direct, map(to_torch, tf_outs), strict=True):
        if is_differentiable(wide):
            is_limit = wide.abs() == torch.finfo(wide.dtype).max  # which depends on the dtype
            wide = torch.where(is_limit, narrow, wide.to(out.dtype))
        assert_close(out, wide, equal_nan=True)

    # TensorFlow does not conjugate every complex gradient; finite differences check those.
    if gradients and not outs[0].is_complex():
        found, upstream = our_gradients(outs, args, torch.randn_like)
        targets = [tf_out for tf_out, out in zip(tf_outs, outs, strict=True) if out.requires_grad]
        upstream = [to_tensorflow(grad, widen=True) for grad in upstream]
        expected = tape.gradient(targets, sources, upstream, tf.UnconnectedGradients.ZERO)
        for our_grad, their_grad in zip(found, expected, strict=True):
            assert_close(our_grad, to_torch(their_grad).to(our_grad.dtype), equal_nan=True)
