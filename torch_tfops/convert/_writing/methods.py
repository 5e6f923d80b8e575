"""Writes a layer's calls as methods. The two modes share every statement that they agree on."""

import difflib
from collections.abc import Mapping

from torch_tfops.convert._writing.attributes import Attributes
from torch_tfops.convert._writing.functions import Function, Statement
from torch_tfops.convert._writing.layers import Call, Layer
from torch_tfops.convert._writing.wrapping import INDENT, WIDTH


def is_only_for_training(layer: Layer) -> bool:
    """Whether, in a model with both modes, it can pass its argument on in inference."""
    calls = layer.calls.get(True, [])
    is_unary = all(len(call.params) == len(call.results) == 1 for call in calls)
    return bool(calls) and is_unary and False not in layer.calls


def layer_methods(attributes: Attributes, has_both_modes: bool) -> list[list[str]]:
    """Also tells each call the name of its method. The longest one is `forward`."""
    layer = attributes.layer
    calls: dict[tuple[str, ...], list[Call]] = {}  # by their parameters, and then their lines
    for modes in _paired(layer):
        params, lines = body(modes, attributes)
        if has_both_modes and is_only_for_training(layer):
            lines = ["if not self.training:", f"{INDENT}return {params[0]}", *lines]
        calls.setdefault((", ".join(["self", *params]), *lines), []).extend(modes.values())
    methods = []
    for place, (params_text, *lines) in enumerate(sorted(calls, key=len, reverse=True)):
        name = attributes.fresh(f"forward_{place + 1}") if place else "forward"
        for call in calls[(params_text, *lines)]:
            call.method = name
        methods.append([f"def {name}({params_text}):", *(INDENT + line for line in lines)])
    return methods


def body(modes: Mapping[bool, Call], attributes: Attributes) -> tuple[list[str], list[str]]:
    """The parameters and lines of a function that makes the call of the layer's mode."""
    functions = {mode: Function(call, attributes) for mode, call in modes.items()}
    first = functions.get(True) or functions[False]
    has_comments = not attributes.layer.path
    if len(modes) == 1:
        return first.params, _lines(first.statements, has_comments)
    skipped = [
        x for x in modes[True].steps if isinstance(x, Call) and is_only_for_training(x.layer)
    ]
    if skipped and Function(modes[True], attributes, skipped).text == functions[False].text:
        return first.params, _lines(first.statements, has_comments)
    return first.params, _merged(first.statements, functions[False].statements, has_comments)


def _paired(layer: Layer) -> list[dict[bool, Call]]:
    """The n-th calls in the two modes share a method, if one could stand in for the other."""
    training, inference = (layer.calls.get(mode, []) for mode in (True, False))
    if len(training) == len(inference) and all(map(_are_alike, training, inference)):
        return [{True: x, False: y} for x, y in zip(training, inference, strict=True)]
    return [{mode: call} for mode, calls in layer.calls.items() for call in calls]


def _are_alike(first: Call, second: Call) -> bool:
    """Whether they take and return as many values, with any that both have in the same place."""
    for pair in (first.params, second.params), (first.results, second.results):
        ours, theirs = ([x if isinstance(x, str) else x.meta["origin"] for x in y] for y in pair)
        if len(ours) != len(theirs):
            return False
        if any(x != y and (x in theirs or y in ours) for x, y in zip(ours, theirs, strict=True)):
            return False
    return True


def _merged(training: list[Statement], inference: list[Statement], has_comments: bool) -> list[str]:
    """Each mode runs exactly its own statements, however the two lists are aligned."""
    old, new = ([statement.lines for statement in x] for x in (training, inference))
    lines = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            lines += _lines(training[a:b], has_comments)
            continue
        first, second = (_lines(x, has_comments, INDENT) for x in (training[a:b], inference[c:d]))
        if first and second and first[-1].startswith(f"{INDENT}return"):
            lines += ["if self.training:", *first, *_lines(inference[c:d], has_comments)]
        elif first:
            lines += ["if self.training:", *first, *(["else:", *second] if second else [])]
        else:
            lines += ["if not self.training:", *second]
    return lines


def _lines(statements: list[Statement], has_comments: bool, margin: str = "") -> list[str]:
    lines, previous = [], None
    for (*others, last), origin in statements:
        if has_comments and origin not in (previous, None):
            previous = origin
            last = _commented(last, str(origin), WIDTH - 2 * len(INDENT) - len(margin))
        lines += [margin + line for line in (*others, last)]
    return lines


def _commented(line: str, origin: str, width: int) -> str:
    """With as much of the end of the node's name as fits."""
    parts = ascii(origin)[1:-1].split("/")
    candidates = (f"{line}  # {'/'.join(parts[start:])}" for start in range(len(parts)))
    return next((x for x in candidates if len(x) <= width), line)
