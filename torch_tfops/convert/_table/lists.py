"""TensorLists, as our TensorArrays. `_passes/arrays.py` turns TF1's TensorArrays into these ops."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import DEVICE, helper, tfops, torch
from torch_tfops.convert._table.registry import Index, Numbers, op

# What the graph knows of the elements is also an input of most reads. Our arrays remember it.
Known = Any


def _new(dtype: torch.dtype, size: Any, element_shape: Numbers, grows: bool) -> Any:
    options: Any = {"dynamic_size": True} if grows else {}
    if isinstance(element_shape, list):
        options["element_shape"] = element_shape
    return tfops.TensorArray(dtype, size, infer_shape=False, device=DEVICE, **options)


@op("TensorListReserve")
def reserve(
    element_shape: Numbers, size: int, *, element_dtype: torch.dtype, _grows: bool = False
) -> Any:
    return _new(element_dtype, size, element_shape, _grows)


@op("EmptyTensorList")
def empty(element_shape: Numbers, most: int, *, element_dtype: torch.dtype) -> Any:
    return _new(element_dtype, 0, element_shape, True)


@op("TensorListFromTensor")
def from_tensor(tensor: Tensor, element_shape: Known, *, _grows: bool = False) -> Any:
    shape = list(tensor.shape[1:]) if isinstance(tensor.ndim, int) and not _grows else -1
    return _new(tensor.dtype, tensor.size(0), shape, _grows).unstack(tensor)


@op("_Unstack")
def unstack(array: Any, rows: Tensor) -> Any:
    return array.scatter(torch.arange(rows.size(0), device=DEVICE), rows)


@op("TensorListScatter", "TensorListScatterV2")
def scatter_new(tensor: Tensor, indices: Tensor, element_shape: Numbers, size: int = -1) -> Any:
    return _new(
        tensor.dtype, max(size, 0) if isinstance(size, int) else size, element_shape, True
    ).scatter(indices, tensor)


@op("TensorListScatterIntoExistingList")
def scatter(array: Any, tensor: Tensor, indices: Tensor) -> Any:
    return array.scatter(indices, tensor)


@op("TensorListSplit")
def split(tensor: Tensor, element_shape: Known, lengths: Tensor, *, _grows: bool = False) -> Any:
    return _new(tensor.dtype, lengths.size(0), -1, _grows).split(tensor, lengths)


@op("TensorListSetItem")
def set_item(
    array: Any, index: Index, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> Any:
    return array.write(index, item)


@op("TensorListGetItem")
def get_item(array: Any, index: Index, element_shape: Known, *, element_dtype: Any) -> Tensor:
    return array.read(index)


@op("TensorListGather")
def gather(array: Any, indices: Tensor, element_shape: Known, *, element_dtype: Any) -> Tensor:
    return array.gather(indices)


@op("TensorListStack")
def stack(array: Any, element_shape: Known, *, element_dtype: Any, num_elements: int) -> Tensor:
    return array.stack()


@op("TensorListConcat", "TensorListConcatV2")
def concat(array: Any, *known: Known, element_dtype: Any, element_shape: Known = None) -> Any:
    return array.concat(), element_lengths(array, DEVICE)


@helper
def element_lengths(array: Any, device: torch.device) -> Tensor:
    lengths = [array.read(index).shape[0] for index in range(int(array.size()))]
    return torch.tensor(lengths, dtype=torch.int64, device=device)


@op("TensorListLength")
def length(array: Any) -> Tensor:
    return array.size()


@op("TensorListPushBack")
def push_back(array: Any, tensor: Tensor) -> Any:
    return array.write(array.size(), tensor)


@op("TensorListPopBack")
def pop_back(array: Any, element_shape: Known, *, element_dtype: Any) -> Any:
    last = array.size() - 1
    return resize_array(array, last), array.read(last)


@op("TensorListResize")
@helper
def resize_array(array: Any, size: Any) -> Any:
    """A copy, element by element."""
    options = {"element_shape": array.element_shape, "device": array.device}
    resized = tfops.TensorArray(array.dtype, int(size), True, infer_shape=False, **options)
    for index in range(min(int(size), int(array.size()))):
        resized = resized.write(index, array.read(index))
    return resized
