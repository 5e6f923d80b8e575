"""Writes small programs of loops from a seed. Each takes `xs` of [ROWS, 3], `w` of [3, 3] and `n`.

`n`, from 0 to ROWS, limits the steps of each `while_loop`.
"""

import itertools
import random
import textwrap

ROWS = 4


def source(seed, for_vmap=False):
    """Under vmap no size may differ between members, and torch has no `_foreach` ops."""
    writer = _Writer(random.Random(seed), for_vmap)
    first, one = writer.loop(["xs[0]", "w[1]"], [], 1)
    second, other = writer.loop(["xs[1]", one], [], 0) if seed % 2 else ([], "xs[2]")
    return "\n".join(_define("program(xs, w, n)", [*first, *second], f"{one}, {other} * 2"))


def _define(head, lines, result):
    return [f"def {head}:", textwrap.indent("\n".join([*lines, f"return {result}"]), "    ")]


class _Writer:
    """`vectors` are the expressions of shape [3] in scope, and `counters` those that index `xs`."""

    def __init__(self, generator, for_vmap):
        self.for_vmap = for_vmap
        self.pick, self.numbers = lambda *options: generator.choice(options), itertools.count()

    def names(self, *stems):
        number = next(self.numbers)
        return [f"{stem}{number}" for stem in stems]

    def vector(self, vectors, counters, depth=2):
        if depth == 0:
            i = self.pick(*counters or ["1"])
            reads = f"xs[{i}]", f"xs.T[:, {i}]", f"xs[1:][{i} % 3]", f"w[:, {i} % 3]"
            return self.pick(*vectors[-2:], *vectors[-2:], self.pick(*vectors), self.pick(*reads))
        a, b = (self.vector(vectors, counters, self.pick(0, depth - 1)) for _ in range(2))
        return self.pick(
            f"torch.tanh({a} @ w + {b})",
            f"torch.sin({a} @ w.T @ w - {b})",
            f"({a} * torch.cos({b}))",
            f"({a}.flip(0) + {b}.detach())",
            f"torch.where({a} > 0.1, {a}, {b} / 2)",
            f"({a} * w.T.flatten().mul_(2)[3:6] + ({b} * w.T).mean(0))",
            f"tfops.unsorted_segment_sum({a} * {b}.sigmoid(), torch.arange(3) // 2, 3)",
        )

    def step(self, vectors, counters, depth):
        """Some lines, which may hold a loop, and a new vector."""
        lines = []
        if depth and self.pick(True, False):
            lines, result = self.loop(vectors, counters, depth - 1)
            vectors = [*vectors[:-1], result, vectors[-1]]
        [name] = self.names("new")
        return [*lines, f"{name} = {self.vector(vectors, counters)}"], name

    def loop(self, vectors, counters, depth):
        kind = self.pick(
            *[self.while_loop] * 3, self.scan, self.map_fn, self.fold, self.rows_of_scans
        )
        lines, expression = kind(vectors, counters, depth)
        [name] = self.names("result")
        return [*lines, f"{name} = {expression}"], name

    def start(self, vectors):
        return self.pick(*vectors, "torch.ones_like(w[0])", "w.T[2]")

    def elements(self):
        return self.pick("xs", "xs[1:]", "w.T", "xs.flip(0) * w[0]")

    def array(self):
        return self.pick(
            "tfops.TensorArray(xs.dtype, xs.shape[0], element_shape=[3])",
            "tfops.TensorArray(xs.dtype, xs.shape[0]).unstack(xs)",
            f"tfops.TensorArray(xs.dtype, {ROWS if self.for_vmap else 1}, True).write(0, w[0])",
        )

    def changes(self, h, g, i):
        """Lines that rebind or overwrite the variables `h` and `g`."""
        [old] = self.names("old")
        return self.pick(
            [],
            [f"{old} = {h}", f"{h} += {g}", f"{h} *= 0.5", f"{g} = {h} - {old}"],
            [] if self.for_vmap else [f"torch._foreach_add_([{h}[{i} % 3]], 0.25)"],
            [f"{old} = {h}[{i} % 3]", f"{h}[:2] *= 0.5", f"{g} = {g} + {old}"],
        )

    def rows_of_scans(self, vectors, counters, depth):
        """The array has no `element_shape`, so the inner loop is traced in a trial step too."""
        body, i, rows = self.names("body", "i", "rows")
        lines, new = self.step(vectors, [*counters, i], 0)
        result = f"{i} + 1, {rows}.write({i}, tfops.scan(torch.add, {new}))"
        start = "(0, tfops.TensorArray(xs.dtype, 2))"
        call = f"tfops.while_loop(lambda i, _: i < 2, {body}, {start})[1].stack().mean(0)"
        return _define(f"{body}({i}, {rows})", lines, result), call

    def while_loop(self, vectors, counters, depth):
        body, i, h, g, out, end = self.names("body", "i", "h", "g", "out", "end")
        limit = self.pick("n", "n - 1", *counters[-1:])
        length = 1 if self.for_vmap else f"{i} // 2 + 1"
        history = f"{out}.gather(torch.arange({length})).mean(0)"
        read = self.pick(f"{out}.read({i} // 2)", f"{out}.read(0)", h, history)
        lines, new = self.step([*vectors, g, read, h], [*counters, i], depth)
        lines = self.changes(h, g, i) + lines
        written = self.pick(
            f"{out}.write({i}, {new})",
            f"{out}.write({i} // 2, {new}).write({i}, {h})",
            f"{out}.write({i}, {new}).write(0, {out}.read(0) * 0.5)",
            out,
        )
        if written == out:
            lines = [line.replace(f"{i} // 2", "0") for line in lines]
        # This root is of 0 in the last step, and its slope matters only if `g` is used after that.
        root = f"({new}.square() + 1).mul({limit} - 1 - {i}).sqrt()"
        pairs = (new, g), (new, h), (g, new), (new, new), (f"{new} + {g} / 4", root)
        state = ", ".join(self.pick(*pairs))
        also = "", f" & ({h}.sum() < 1.2345)", f" & (xs[{i}, 0] < 9)"
        condition = f"({i} < {limit})" + self.pick(*also)
        start = f"0, {self.start(vectors)}, {self.start(vectors)}, {self.array()}"
        call = f"lambda {i}, {h}, *_: {condition}, {body}, ({start}), maximum_iterations={ROWS}"
        lines = _define(f"{body}({i}, {h}, {g}, {out})", lines, f"{i} + 1, {state}, {written}")
        parts = f"{end}[1]", f"{end}[2]", f"{end}[3].stack().sin().sum(0)"
        parts = parts[::2] if root in state else parts
        result = self.pick(parts[0], parts[-1], " + ".join(parts))
        return [*lines, f"{end} = tfops.while_loop({call})"], result

    def scan(self, vectors, counters, depth):
        body, h, x = self.names("body", "h", "x")
        lines, new = self.step([*vectors, x, h], counters, depth)
        start, reverse = self.pick("None", self.start(vectors)), self.pick(False, True)
        call = f"tfops.scan({body}, {self.elements()}, {start}, reverse={reverse})"
        return _define(f"{body}({h}, {x})", lines, new), call + self.pick(
            "[1]", ".cumsum(0).mean(0)"
        )

    def map_fn(self, vectors, counters, depth):
        body, x = self.names("body", "x")
        lines, new = self.step([*vectors, x], counters, depth)
        call = f"tfops.map_fn({body}, {self.elements()})[{self.pick(0, 0, 1)}].cumsum(0).mean(0)"
        return _define(f"{body}({x})", lines, f"{new}, {x}"), call

    def fold(self, vectors, counters, depth):
        body, pair, x, i = self.names("body", "pair", "x", "i")
        lines, new = self.step([*vectors, x, f"{pair}[0]"], [*counters, i], depth)
        lines = [f"{x}, {i} = slices", *lines]
        result = f"{new}, {pair}[1].write({i}, {new})"
        start = f"({self.start(vectors)}, {self.array()})"
        call = f"tfops.{self.pick('foldl', 'foldr')}({body}, (xs, torch.arange({ROWS})), {start})"
        ending = self.pick("[0]", "[1].stack().sin().sum(0)")
        return _define(f"{body}({pair}, slices)", lines, result), call + ending
