"""Decides which random ops draw from torch's generator, and which give TensorFlow's own numbers.

A draw takes torch's numbers only if nobody could tell: its seed advances in each call, no other
draw has the same seed, and the model's author did not choose it. A dropout mask is the exception to
the last rule, since it is large, and only its distribution matters. Every other draw keeps its
seed, and computes TensorFlow's numbers from that in `_table/random.py`.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from torch_tfops.convert._graph import (
    Node,
    Output,
    Region,
    Type,
    Variable,
    ancestors,
    rewrite,
    users,
    walk,
)
from torch_tfops.convert._passes.plumbing import UPDATES
from torch_tfops.convert._passes.pruning import prune

# The op with state, and how many inputs after the shape make the seed.
_STATELESS = {
    "StatelessRandomUniform": ("RandomUniform", 1),
    "StatelessRandomUniformV2": ("RandomUniform", 3),
    "StatelessRandomNormal": ("RandomStandardNormal", 1),
    "StatelessRandomNormalV2": ("RandomStandardNormal", 3),
    "StatelessTruncatedNormal": ("TruncatedNormal", 1),
    "StatelessTruncatedNormalV2": ("TruncatedNormal", 3),
    "StatelessRandomUniformInt": ("RandomUniformInt", 1),
    "StatelessRandomUniformIntV2": ("RandomUniformInt", 3),
    "StatelessShuffle": ("RandomShuffle", 3),
}
_WITH_COUNTER = {op: stateless for stateless, (op, count) in _STATELESS.items() if count == 3}
RANDOM = {*_WITH_COUNTER, "Multinomial"}  # these draw from torch's generator

# Keras makes up seeds at random below 10**9, so a small one was all but surely written by hand.
_LARGEST_CHOSEN_SEED = 2**17
_NO_GLOBAL_SEED = 87654321  # what TensorFlow pairs an op's seed with, if no global one is set
_PHILOX = 1
_COUNTERS_PER_NUMBER = 256  # by which TensorFlow advances a stateful op's counter


def drop_seeds(root: Region) -> None:
    loop_of = _innermost_loops(root)
    seeded = _seeded_stateful_draws(root, loop_of)
    private = _private_stateless_draws(root, loop_of)

    def rule(node: Node, region: Region) -> None:
        if node in seeded:
            _count_in_a_variable(node, region)
        elif node in private:
            op, count = _STATELESS[node.op]
            node.op, node.inputs = op, [node.inputs[0], *node.inputs[1 + count :]]
            has_dtype = op not in ("RandomUniformInt", "RandomShuffle")
            node.attrs = {"dtype": node.attrs["dtype"]} if has_dtype else {}

    rewrite(root, rule)
    _drop_unread_state(root, {x for variables in private.values() for x in variables})


def _innermost_loops(root: Region) -> dict[Node, Node]:
    loops: dict[Node, Node] = {}
    for loop in (x for x in walk(root) if x.op == "_While"):  # inner ones come first
        loops = dict.fromkeys(walk(loop.regions[0]), loop) | loops
    return loops


def _is_chosen(seed: int, draw: Node, loop_of: dict[Node, Node]) -> bool:
    """A loop that advanced a seed would not compile, so there only a shared one is kept."""
    is_mask = "dropout" in draw.name.lower()
    return abs(seed) <= _LARGEST_CHOSEN_SEED and not is_mask and draw not in loop_of


def _seeded_stateful_draws(root: Region, loop_of: dict[Node, Node]) -> set[Node]:
    seeds = {x: (x.attrs["seed"], x.attrs["seed2"]) for x in walk(root) if x.op in RANDOM}
    counts = Counter(seeds.values())
    found = set()
    for draw, (first, second) in seeds.items():
        is_shared = counts[first, second] > 1 and (first, second) != (0, 0)
        if draw.op not in _WITH_COUNTER:
            if is_shared:
                draw.op += ", with a seed that another op shares"  # and so is refused
        elif is_shared or (first == _NO_GLOBAL_SEED and _is_chosen(second, draw, loop_of)):
            found.add(draw)
    return found


def _private_stateless_draws(root: Region, loop_of: dict[Node, Node]) -> dict[Node, set[Node]]:
    """Those that may draw from torch, with the variables that their seeds come from."""
    states = _states_read(root)
    reads: dict[Node, set[Node]] = {}
    candidates = []
    for draw in (x for x in walk(root) if x.op in _STATELESS):
        sources = ancestors(x.node for x in draw.inputs[1 : 1 + _STATELESS[draw.op][1]])
        reads[draw] = sources & states.keys()
        if reads[draw] and not any(x.op in ("_Input", "_Param", *RANDOM) for x in sources):
            candidates.append(draw)
    counts = Counter(x for own in reads.values() for x in {states[read] for read in own})

    def is_private(draw: Node, read: Node) -> bool:
        seed = int(_variable(read).value.flatten()[0])
        is_fresh = counts[states[read]] == 1 and loop_of.get(read) is loop_of.get(draw)
        return is_fresh and not _is_chosen(seed, draw, loop_of)

    return {
        draw: {read.inputs[0].node for read in reads[draw]}
        for draw in candidates
        if all(is_private(draw, read) for read in reads[draw])
    }


def _states_read(root: Region) -> dict[Node, Hashable]:
    """For each read of an integer variable that advances, a key that equal values share."""
    updates: Counter[Output] = Counter()
    found = {}
    for node in walk(root):
        if (
            node.op in ("ReadVariableOp", "RngReadAndSkip")
            and node.inputs[0].node.op == "_Variable"
        ):
            value = _variable(node).value
            if not value.is_floating_point() and 0 < value.numel() <= 4:
                found[node] = (*value.flatten().tolist(), updates[node.inputs[0]])
        if node.op in UPDATES:
            updates[node.inputs[0]] += 1
    return {read: key for read, key in found.items() if updates[read.inputs[0]]}


def _variable(read: Node) -> Variable:
    return read.inputs[0].node.attrs["variable"]


def _count_in_a_variable(draw: Node, region: Region) -> None:
    """Turns a stateful op into a stateless one, and a variable that holds its counter."""

    def add(op: str, inputs: list[Output], type: Type, **attrs: Any) -> Output:
        return region.add(f"{draw.name}/{op}", op, inputs, type, **attrs)

    def integers(value: Any, dtype: torch.dtype = torch.int64) -> Output:
        return region.add_integers(f"{draw.name}/Const", value, dtype)

    def cast(x: Output, dtype: torch.dtype) -> Output:
        return add("Cast", [x], Type(dtype, x.type.shape), DstT=dtype)

    pair, vector = Type(torch.int64, (2,)), Type(torch.int64, (None,))
    if draw.op == "RandomShuffle":  # a counter gives four words, and each row but one takes a word
        shape = add("Shape", draw.inputs, vector, out_type=torch.int64)
        rows = add("Slice", [shape, integers([0]), integers([1])], vector)
        words = add("Mul", [add("AddV2", [rows, integers(2)], vector), integers([1, 0])], pair)
        step = add("FloorDiv", [words, integers(4)], pair)
    else:
        shape = cast(draw.inputs[0], torch.int64)
        count = add("Prod", [shape, integers(0)], Type(torch.int64, ()), keep_dims=False)
        step = add("Mul", [count, integers([_COUNTERS_PER_NUMBER, 0])], pair)
    first = Variable(f"{draw.name}/counter", torch.tensor([0, draw.attrs["seed2"]]), False)
    variable = add("_Variable", [], pair, variable=first, is_seed=True)
    counter = add("ReadVariableOp", [variable], pair, dtype=torch.int64)
    update = Node(f"{draw.name}/advance", "AssignAddVariableOp", [variable, step], is_effect=True)
    update.attrs["dtype"] = torch.int64
    region.nodes.append(update)
    key = cast(integers([draw.attrs["seed"]]), torch.uint64)
    draw.inputs[1:1] = key, cast(counter, torch.uint64), integers(_PHILOX, torch.int32)
    draw.op = _WITH_COUNTER[draw.op]
    has_dtype = draw.op not in ("StatelessRandomUniformIntV2", "StatelessShuffle")
    draw.attrs = {"dtype": draw.attrs["dtype"]} if has_dtype else {}


def _drop_unread_state(root: Region, seeds: set[Node]) -> None:
    """Without their updates, seeds are pruned. One that something else reads goes on advancing."""
    updates = [x for x in walk(root) if x.op in UPDATES and x.inputs[0].node.op == "_Variable"]
    # Some layers advance their seed in inference too, where nothing draws from it.
    for update in updates:
        if update.op == "RngReadAndSkip" or "seed_generator_state" in _variable(update).name:
            update.inputs[0].node.attrs["is_seed"] = True
            seeds.add(update.inputs[0].node)
    if not seeds:
        return
    prune(root)
    used_by = users(root)
    for seed in seeds:
        own = [x for x in updates if x.inputs[0].node is seed]
        feeding = ancestors(own, lambda x: x.op not in ("Const", "Shape", "Size"))
        reading = {x for x in feeding if seed in ancestors([x], feeding.__contains__)}
        outputs = (x for node in reading for x in node.outputs)
        if all(user in feeding for x in outputs for user in used_by.get(x, ())):
            for update in own:
                update.is_effect = False
