"""What the loops may use of this family, beside `TensorArray` itself."""

from torch_tfops.tensor_array._array import as_slots, make_array
from torch_tfops.tensor_array._buffer import Buffer
from torch_tfops.tensor_array._ops import check_integers
from torch_tfops.tensor_array._primitives import CheckedIndices
from torch_tfops.tensor_array._slots import Slots
from torch_tfops.tensor_array._spec import Shape, Spec, is_compatible
