"""Writes small programs from a seed, each near a pattern that we rewrite under Inductor.

A program may miss its pattern, use its intermediates again, and change its inputs in place once it
has read them. Each takes the tensors of `inputs`, by name, and returns one tensor.
"""

import random

import torch


def inputs():
    """Those with a gradient, and those without."""
    shapes = {"x": (5, 2), "weights": (7, 1), "images": (2, 4, 4, 32), "bias": (32,)}
    learned = {name: torch.randn(shape).double() * 3 for name, shape in shapes.items()}
    others = {
        "sources": torch.randint(-5, 5, (7,)),
        "targets": torch.randint(-1, 5, (7,)),
        "memory": torch.randn(5, 2).double() * 3,
        "mean": torch.randn(32).double(),
    }
    return learned, others


def source(seed, in_torchs_ops=False):
    """The programs `in_torchs_ops` hold none of ours, so only our backend rewrites them."""
    generator = random.Random(seed)

    def pick(*options):
        return generator.choice(options)

    families = [_messages, _pooled, _normalized, _masked, _dropped_in]
    lines, kept, read = (_scattered if in_torchs_ops else families[seed % 5])(pick)
    for name in read:
        lines += pick([], _change(pick, name), _change(pick, name))
    terms = ["out.sin().sum()", *(f"{name}.cos().sum()" for name in kept if pick(0, 0, 1))]
    terms += ["bias[0]", *pick([], [f"({read[0]} * 0.5).sum()"])]  # so there is always a gradient
    head = "def program(x, weights, images, bias, sources, targets, memory, mean):"
    return "\n    ".join([head, *lines, f"return {' + '.join(terms)}"])


def _change(pick, name):
    """Eager code allows each, since the programs save only copies of their inputs."""
    if name in ("sources", "targets"):
        return [f"{name}.copy_({name}.flip(0))"]
    change = pick(
        f"{name}.add_(10)",
        f"{name}.copy_(({name} * 1).clamp(min=0) - 1)",
        f"{name}[0].neg_()",
        f"torch.nn.functional.relu6({name}, inplace=True)",
    )
    return pick([change], ["with torch.no_grad():", f"    {change}"])


def _passing(pick, *reduction):
    table = pick("x", "memory", "(x + memory)", "memory.flip(0)", "x[:, :1]")
    rows = pick(
        f"{table}[sources * 1]",
        f"{table}.index_select(0, sources % 5)",
        f"({table} * 1).gather(0, (sources % 5)[:, None].expand(7, {table}.shape[1]))",
    )
    weights = pick("weights.clone()", "weights.sigmoid()", "(weights * 1).expand(7, 2)")
    message = pick(
        *("rows * w", "w * rows", "rows * w + x[targets * 1] * w", "rows.relu() * w"),
        *("rows * 1", "rows * x[targets * 1]", "rows * w * w * 0.5", "rows - x[targets * 1]"),
    )
    lines = [f"rows, w = {rows}, {weights}", f"message = {message}", *reduction]
    return lines, ["rows", "message"], ["x", "memory", "weights", pick("sources", "targets")]


def _messages(pick):
    name = f"unsorted_segment_{pick('sum', 'sum', 'mean', 'sqrt_n', 'max', 'min')}"
    return _passing(pick, f"out = tfops.{name}(message, targets * 1, 5).clamp(-99, 99)")


def _dropped_in(pick):
    index = pick("targets % 5", "(targets % 5)[:, None].expand_as(message)")
    out = pick("None, 5", "None, 7", "memory[:, : message.shape[1]] * 1, None")
    reduce = pick("sum", "mean", "min", "max")
    return _passing(pick, f"out = tfops.scatter.scatter(message, {index}, 0, {out}, '{reduce}')")


def _scattered(pick):
    start = pick("message.new_zeros(5, width)", "x[:, :width] * 1", "message.new_ones(5, width)")
    index = pick(
        "ids[:, None].expand(7, width)",
        "ids.view(7, 1).repeat(1, width)",
        "(ids[:, None] + torch.arange(width)) % 5",
    )
    how, own = pick("sum", "mean", "amin", "amax"), pick(False, True)
    reduction = pick(
        "start.index_add(0, ids, message)",
        "start.index_put_((ids - 2,), message, accumulate=True)",
        "start.scatter_add_(0, index, message)",
        f"start.scatter_reduce(0, index, message, '{how}', include_self={own})",
        f"start.scatter_reduce_(0, index, message, '{how}', include_self={own})",
        "start.scatter_add(0, index, message) / start.index_add(0, ids, message * 0 + 1).clamp(1)",
        "message.exp() / (start.abs() + 1).scatter_add(0, index, message.exp())[ids]",
    )
    lines = ["ids, width = targets % 5, message.shape[1]", f"start, index = {start}, {index}"]
    return _passing(pick, *lines, f"out = {reduction}")


def _activated(pick, name):
    return pick(f"{name}.relu()", f"tfops.relu({name})", f"tfops.relu6({name})", f"{name}.abs()")


def _pooled(pick):
    lines = [f"shifted = images {pick('+ bias', '+ bias + mean', '- bias')}"]
    lines += [f"active = {_activated(pick, 'shifted')}"]
    window = pick("2, 2, 'VALID'", "3, 2, 'SAME'", "2, 1, 'SAME'")
    lines += [f"out = tfops.{pick('max', 'max', 'avg')}_pool2d(active, {window})"]
    return lines, ["shifted", "active"], ["images", "bias", "mean"]


def _normalized(pick):
    normalized = pick(
        "tfops.batch_normalization(images * 1, mean * 1, mean.exp(), bias * 1, None, 0.01)",
        "tfops.fused_batch_norm(images * 1, bias.exp(), bias + mean)[0]",
    )
    lines = [f"line = {normalized}", f"summed = line{pick('', ' + images', ' + mean')}"]
    lines += [f"out = {_activated(pick, 'summed')}"]
    return lines, ["line", "summed"], ["images", "mean", "bias"]


def _masked(pick):
    ours = pick("tfops.unsorted_segment_sum(x, torch.arange(5), 5)", "tfops.softplus(x * 1)")
    lines = pick(
        ["mask = memory > 0", f"out = torch.where(mask, {ours}, 0.0)"],
        [f"out = {ours} * memory.clamp(min=0)"],
        ["old = memory.clone()", f"out = {ours} * old.T.T"],
        [f"out = {ours} + torch.nn.functional.relu6(x, inplace=True).clone()"],
    )
    return lines, [], ["memory", "x"]
