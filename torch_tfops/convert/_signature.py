"""The module's `forward`: it checks its arguments, runs the graph, and nests the results."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from torch_tfops.convert._builder import Builder
from torch_tfops.convert._graph import Names, Region
from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._recording import DEVICE, helper, recording, tfops, torch
from torch_tfops.convert._refusals import check_types
from torch_tfops.convert._state import LOSS_METHOD, identifier


@helper
def as_input(name: str, value: Any, shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """Takes arrays and lists too. None in `shape` is a free size."""
    is_float = dtype.is_floating_point or dtype.is_complex
    if not isinstance(value, Tensor):
        value = value.copy() if hasattr(value, "strides") else value  # which may be negative
        value = torch.as_tensor(value, dtype=dtype if is_float else None, device=device)
    if shape is not None and (
        value.ndim != len(shape)
        or any(size is not None and value.shape[dim] != size for dim, size in enumerate(shape))
    ):
        raise ValueError(f"{name} must have shape {shape}, got {list(value.shape)}")
    if (value.is_floating_point() and not is_float) or (
        value.is_complex() and not dtype.is_complex
    ):
        raise TypeError(f"{name} must have dtype {dtype}, got {value.dtype}")
    cast = value.to(dtype)
    if not is_float and cast is not value:
        message = f"{name} has a value that does not fit in {dtype}"
        cast = tfops.export.checked(cast, cast.to(value.dtype) == value, message)
    return cast


@helper
def sparse_parts(value: Any) -> Any:
    """Takes a sparse or dense tensor, or TensorFlow's `(indices, values, dense_shape)`."""
    if not isinstance(value, Tensor):
        return value
    value = value.to_sparse().coalesce()
    return value.indices().T, value.values(), list(value.shape)


def build(model: Model, root: Region, arguments: dict[str, Any], builder: Builder) -> fx.Graph:
    """With `model.loss`, that is the region's last result, and the graph returns it second."""
    with recording(builder.recorder):
        names = Names(["self"])
        given = {names.fresh(identifier(key)): x for key, x in arguments.items()}
        parameters = [builder.recorder.parameter(name) for name in given]
        for (name, nest), parameter in zip(given.items(), parameters, strict=True):
            _take(builder, root, name, nest, parameter)
        builder.run(root.nodes)
        for output in root.results:
            if not isinstance(output.type.dtype, torch.dtype | None):
                builder.refusals.add(output.node, f"a result of dtype {output.type.dtype}")
        builder.refusals.raise_if_any()
        builder.recorder.origin = None
        # A result must not be the module's own tensor, which the caller could then change.
        results = [
            x.clone() if x.node.op == "get_attr" else x for x in builder.tensors(root.results)
        ]
        returned = nested(model.structure, results)
        if LOSS_METHOD in (*model.methods, *model.left_out):
            terms = results[-1:] if model.loss else []
            builder.recorder.output([returned, *terms]).meta["has_loss"] = True
        else:
            builder.recorder.output(returned)
    return builder.recorder.graph


def needed_arguments(model: Model, root: Region) -> dict[str, Any]:
    return {
        key: nest
        for key, nest in model.arguments.items()
        if any(root.params[place].op == "_Input" for place in _places(nest))
    }


def nested(nest: Any, leaves: list[Any]) -> Any:
    if isinstance(nest, dict):
        return {key: nested(value, leaves) for key, value in nest.items()}
    if isinstance(nest, (list, tuple)):
        items = [nested(item, leaves) for item in nest]
        return getattr(nest, "_make", type(nest))(items)
    return None if nest is None else leaves[nest]


def _places(nest: Any) -> Iterator[int]:
    if isinstance(nest, int):
        yield nest
    elif nest is not None:
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _places(item)


def _take(builder: Builder, root: Region, label: str, nest: Any, value: Any) -> None:
    if isinstance(nest, int):
        param = root.params[nest]
        if param.op == "_Unused":
            return
        try:
            check_types(param, False)
        except NotImplementedError as error:
            return builder.refusals.add(param, str(error))
        dtype, shape = param.types[0]
        sizes = None if shape is None else list(shape)
        checked = value if dtype is None else as_input(label, value, sizes, dtype, DEVICE)
        builder.values.bind(param.outputs, [checked])
    elif nest is not None:
        value = sparse_parts(value) if isinstance(nest, Sparse) else value
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            _take(builder, root, f"{label}[{key!r}]", item, value[key])
