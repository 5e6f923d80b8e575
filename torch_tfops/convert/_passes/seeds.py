"""Keras draws its noise from stateless ops, with a seed that it advances. We draw from torch."""

from torch_tfops.convert._graph import Node, Region, ancestors, rewrite, users, walk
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
}
RANDOM = {*(op for op, _ in _STATELESS.values()), "Multinomial", "RandomShuffle"}
_ADVANCING = (*UPDATES, "RngReadAndSkip")


def drop_seeds(root: Region) -> None:
    """An op whose seed stays the same is left, and refused: its numbers would have to repeat."""
    advanced = {node.inputs[0].node for node in walk(root) if node.op in _ADVANCING}
    # Some layers advance their seed in inference too, where nothing draws from it.
    seeds = {
        x
        for x in advanced
        if x.op == "_Variable" and "seed_generator_state" in x.attrs["variable"].name
    }

    def rule(node: Node, region: Region) -> None:
        if node.op not in _STATELESS:
            return
        op, count = _STATELESS[node.op]
        sources = ancestors(x.node for x in node.inputs[1 : 1 + count])
        if sources & advanced or any(x.op in RANDOM for x in sources):
            seeds.update(sources & advanced)
            node.op, node.inputs = op, [node.inputs[0], *node.inputs[1 + count :]]
            node.attrs = {} if op == "RandomUniformInt" else {"dtype": node.attrs["dtype"]}

    rewrite(root, rule)
    if not seeds:
        return
    # Without their updates, seeds are pruned. One that something else reads must go on advancing.
    updates = [x for x in walk(root) if x.op in UPDATES and x.inputs[0].node in seeds]
    prune(root)
    used_by = users(root)
    for seed in seeds:
        own = [x for x in updates if x.inputs[0].node is seed]
        feeding = ancestors(own)
        outputs = (x for node in feeding if node.op != "Const" for x in node.outputs)
        if all(user in feeding for x in outputs for user in used_by.get(x, ())):
            for update in own:
                update.is_effect = False
