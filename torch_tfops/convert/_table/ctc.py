"""Connectionist temporal classification. Logits are `[time, batch, classes]`."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._control import scan
from torch_tfops.convert._recording import functional, helper, torch
from torch_tfops.convert._table.checks import check
from torch_tfops.convert._table.registry import op


def _add_loss(name: str, blank_is_first: bool) -> None:
    @op(name)
    def loss(
        logits: Tensor,
        indices: Tensor,
        values: Tensor,
        lengths: Tensor,
        *,
        preprocess_collapse_repeated: bool,
        ctc_merge_repeated: bool,
        ignore_longer_outputs_than_inputs: bool,
    ) -> Any:
        options: dict[str, Any] = {
            "blank_is_first": blank_is_first,
            "collapses_labels": preprocess_collapse_repeated,
            "merges_repeats": ctc_merge_repeated,
            "ignores_long_labels": ignore_longer_outputs_than_inputs,
        }
        arguments = logits, indices, values, lengths
        # The second output is seldom used, and is then not written.
        return ctc_loss(*arguments, **options), ctc_gradient(*arguments, **options)


_add_loss("CTCLoss", False)
_add_loss("CTCLossV2", True)


@helper
def ctc_gradient(logits: Tensor, *others: Any, **options: Any) -> Tensor:
    return torch.func.grad(lambda x: ctc_loss(x, *others, **options).sum())(logits.detach())


@helper
def ctc_loss(
    logits: Tensor,
    indices: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    blank_is_first: bool,
    collapses_labels: bool,
    merges_repeats: bool,
    ignores_long_labels: bool,
) -> Tensor:
    """The labels are a sparse `[batch, length]` tensor. Labels that no path gives cost infinity."""
    steps, batch, classes = logits.shape
    blank, rows = 0 if blank_is_first else classes - 1, indices[:, 0]
    check(((lengths >= 0) & (lengths <= steps)).all(), "CTCLoss: a length exceeds the logits")
    given = torch.zeros_like(lengths).index_add(0, rows, torch.ones_like(rows, dtype=lengths.dtype))
    if not ignores_long_labels:
        check((given <= lengths).all(), "CTCLoss: a sequence has more labels than steps")
    labels, counts = ctc_labels(rows, values, batch, classes, blank, collapses_labels)

    is_running = torch.arange(steps, device=logits.device)[:, None] < lengths
    log_probabilities = logits.where(is_running.unsqueeze(2), 0).log_softmax(2)
    total = ctc_paths(log_probabilities, labels, counts, is_running, blank, merges_repeats)
    # With no path, TensorFlow's gradient is the softmax.
    pull = logits.where(is_running.unsqueeze(2), 0).logsumexp(2).sum(0)
    loss = torch.where(total < -1e29, torch.inf + (pull - pull.detach()), -total)
    return loss.where((lengths > 0) & (given <= lengths), 0)


def ctc_labels(
    rows: Tensor, values: Tensor, batch: int, classes: int, blank: int, collapses: bool
) -> Any:
    """The labels padded with blanks, and how many each row has. Blanks may end a row."""
    same_row = functional.pad(rows[1:] == rows[:-1], [1, 0])[: rows.shape[0]]
    is_label = (values != blank) & (values < classes)
    check((values >= 0).all(), "CTCLoss: a label is negative")
    check(~(same_row & is_label & ~is_label.roll(1)).any(), "CTCLoss: a label follows a blank")
    if collapses:
        is_label = is_label & ~(same_row & (values == values.roll(1)))
    rows, values = rows[is_label], values[is_label].long()
    counts = rows.bincount(minlength=batch)
    columns = torch.arange(rows.shape[0], device=rows.device) - (counts.cumsum(0) - counts)[rows]
    padded = values.new_full((batch, int(counts.max())), blank)
    return padded.index_put((rows, columns), values), counts


def ctc_paths(
    log_probabilities: Tensor,
    labels: Tensor,
    counts: Tensor,
    is_running: Tensor,
    blank: int,
    merges_repeats: bool,
) -> Tensor:
    """The forward algorithm, over states that are the labels with blanks around each.

    Impossible states get -1e30, since -inf would give NaN gradients.
    """
    never = -1e30
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(states, [0, 1], value=blank)
    is_blank = states == blank
    may_stay = is_blank | merges_repeats
    may_skip = ~is_blank & ~((states == states.roll(2, 1)) & merges_repeats)
    steps = log_probabilities.shape[0]
    emitted = log_probabilities.gather(2, states.expand(steps, -1, -1)).clamp(min=never)

    def step(alpha: Tensor, emitted: Tensor, is_running: Tensor) -> Any:
        shifted = functional.pad(alpha, [2, 0], value=never)
        ways = (
            alpha.where(may_stay, never),
            shifted[:, 1:-1],
            shifted[:, :-2].where(may_skip, never),
        )
        return ((torch.stack(ways).logsumexp(0) + emitted).where(is_running[:, None], alpha),)

    # Before the first step, all paths are in the first blank.
    first = functional.pad(
        emitted.new_zeros(states.shape[0], 1), [0, 2 * labels.shape[1]], value=never
    )
    [alpha] = scan(step, steps, [first], [emitted, is_running])
    ends = torch.stack([2 * counts, 2 * counts + 1], 1)
    return functional.pad(alpha, [1, 0], value=never).gather(1, ends).logsumexp(1)


@op("CTCGreedyDecoder")
@helper
def ctc_greedy_decode(
    logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int
) -> Any:
    """The parts of a sparse `[batch, length]` tensor, and minus the sum of the best logits."""
    steps, batch, classes = logits.shape
    check((lengths <= steps).all(), "CTCGreedyDecoder: a length exceeds the logits")
    scores, best = logits.detach().transpose(0, 1).max(2)
    is_running = torch.arange(steps, device=logits.device) < lengths[:, None]
    is_kept = is_running & (best != blank_index % classes)
    if merge_repeated:
        is_kept = is_kept & (best != functional.pad(best, [1, 0], value=-1)[:, :-1])
    rows, times = is_kept.nonzero().unbind(1)
    indices = torch.stack([rows, is_kept.cumsum(1)[rows, times] - 1], 1)
    longest = functional.pad(is_kept.sum(1), [0, 1]).max()
    shape = torch.stack([torch.full_like(longest, batch), longest])
    return indices, best[rows, times], shape, -scores.where(is_running, 0).sum(1, keepdim=True)
