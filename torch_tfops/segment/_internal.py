"""What the rest of the package may use of this family, beside its public functions."""

from torch_tfops.segment._along import _portable as along
from torch_tfops.segment._along._portable import aligned, checked_slots, widened
from torch_tfops.segment._along._primitives import (
    ALONG,
    AddAlong,
    ExtremumAlong,
    RunIds,
    TakeAlong,
    as_rows,
    without_repeats,
)
from torch_tfops.segment._checks import check_length, integer_vector, integers, is_prefix
from torch_tfops.segment._edges._attempts import attempt_edges
from torch_tfops.segment._edges._gathering import reduce_edges, weighted_form, zero_void
from torch_tfops.segment._edges._ops import GROUPED, SOFTMAX
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._sparse_primitives import Distinct, SparseLookup
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._formulas import _graph_ops as graph_ops
from torch_tfops.segment._fusion._rewrites import ASKED
from torch_tfops.segment._ids._ops import FROM_IDS
from torch_tfops.segment._ids._portable import checked_offsets, checked_values, find_ends
from torch_tfops.segment._ids._primitives import CheckedIndices, Group, OfIds
from torch_tfops.segment._rows._primitives import LINEAR, Add, Reduce, Spread
from torch_tfops.segment._rows._products import per_row
from torch_tfops.segment._rows._softmax_primitives import SoftmaxVjp
