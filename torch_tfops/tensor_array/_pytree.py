"""Registers TensorArray as a pytree, whose leaves are its written elements.

So vmap maps over a dimension of the elements, and `tree_map` may change their shape, dtype or
device. An array whose size or lengths only a running graph knows has its padded tensors as leaves.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.tracing import is_static, pytree
from torch_tfops.tensor_array import _trie
from torch_tfops.tensor_array._array import TensorArray, as_slots, make_array
from torch_tfops.tensor_array._buffer import Buffer
from torch_tfops.tensor_array._slots import CLEARED, Slots
from torch_tfops.tensor_array._spec import Spec

# Only numbers, strings and tuples, so that an exported program can save it.
Context = tuple[Any, ...]


def _flatten_with_keys(array: TensorArray) -> tuple[list[tuple[Any, Any]], Context]:
    leaves, context = _flatten(array)
    return [(pytree.SequenceKey(place), leaf) for place, leaf in enumerate(leaves)], context


def _flatten(array: TensorArray) -> tuple[list[Any], Context]:
    store, spec = array._open("tree_flatten"), array._spec
    layout: tuple[Any, ...]
    if isinstance(store, Buffer) and not _comes_apart(store):
        parts = store.values, store.size, store.lengths
        leaves = [part for part in parts if part is not None]
        layout = ("buffer", store.size is not None, store.lengths is not None)
    else:
        store = as_slots(store)
        items = _trie.items(store.trie)
        leaves = [item for _, item in items if not isinstance(item, str)]
        written = tuple(index for index, item in items if not isinstance(item, str))
        cleared = tuple(index for index, item in items if isinstance(item, str))
        layout = ("slots", store.size, written, cleared)
        leaves += [] if store.sizes is None else [store.sizes]
    # Leave out what the leaves tell, so that arrays match whatever has been done to them.
    if isinstance(store, Buffer) or written:
        return leaves, (None, None, None, spec.has_full_shape, *spec[3:], layout)
    device = None if spec.device is None else str(spec.device)
    dtype = str(spec.dtype).removeprefix("torch.")
    return leaves, (dtype, device, spec.shape, False, *spec[3:], layout)


def _comes_apart(buffer: Buffer) -> bool:
    is_plain = buffer.size is None and buffer.lengths is None
    return buffer.has_known_layout() or (is_plain and is_static(buffer.values.shape[0]))


def _unflatten(children: Iterable[Any], context: Context) -> TensorArray:
    leaves = list(children)
    dtype, device, shape, is_uniform, *options, layout = context
    store: Slots | Buffer
    if layout[0] == "buffer":
        _, has_size, has_lengths = layout
        lengths = leaves[-1] if has_lengths else None
        store = Buffer(leaves[0], leaves[1] if has_size else None, lengths)
    else:
        _, size, written, cleared = layout
        trie = _trie.EMPTY
        for index, leaf in zip(written, leaves, strict=False):
            trie = _trie.put(trie, index, leaf)
        for index in cleared:
            trie = _trie.put(trie, index, CLEARED)
        store = Slots(trie, size, leaves[-1] if len(leaves) > len(written) else None)
    if dtype is not None:
        dtype, device = getattr(torch, dtype), None if device is None else torch.device(device)
    elif isinstance(first := leaves[0], Tensor):
        dtype, device = first.dtype, first.device
        if is_uniform:
            shape = tuple(first.shape[1:] if layout[0] == "buffer" else first.shape)
    elif is_uniform:  # placeholders, such as vmap's in_dims, must flatten to the same context
        shape = ()
    return make_array(Spec(dtype, device, shape, *options), store)


def _as_tuples(dumped: Any) -> Any:
    return tuple(map(_as_tuples, dumped)) if isinstance(dumped, (list, tuple)) else dumped


pytree.register_pytree_node(
    TensorArray,
    _flatten,
    _unflatten,
    serialized_type_name="torch_tfops.TensorArray",
    to_dumpable_context=_as_tuples,
    from_dumpable_context=_as_tuples,
    flatten_with_keys_fn=_flatten_with_keys,
)
