"""PyTorch Geometric's aggregations and commonest layers, on the segment ops.

Each class has the name, the arguments and the state dict of the one that it replaces.
`import torch_tfops` does not import this module, since torch_geometric is optional.
"""

import importlib.util

if importlib.util.find_spec("torch_geometric") is None:
    raise ModuleNotFoundError(
        "torch_tfops.pyg needs PyTorch Geometric: pip install torch-geometric",
        name="torch_geometric",
    )

from torch_tfops._torch.torchscript import refuse_scripting as _refuse_scripting
from torch_tfops.pyg._aggregations import (
    MaxAggregation,
    MeanAggregation,
    MinAggregation,
    MulAggregation,
    PowerMeanAggregation,
    SoftmaxAggregation,
    StdAggregation,
    SumAggregation,
    VarAggregation,
)
from torch_tfops.pyg._aggregations import admit_to_fused_aggregation as _admit_to_fused_aggregation
from torch_tfops.pyg._attention import GATConv, GATv2Conv, TransformerConv
from torch_tfops.pyg._layers import GCNConv, GINConv, GINEConv, GraphConv, SAGEConv

__all__ = [
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GraphConv",
    "MaxAggregation",
    "MeanAggregation",
    "MinAggregation",
    "MulAggregation",
    "PowerMeanAggregation",
    "SAGEConv",
    "SoftmaxAggregation",
    "StdAggregation",
    "SumAggregation",
    "TransformerConv",
    "VarAggregation",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # which pickles name
_refuse_scripting(__name__)
_admit_to_fused_aggregation()
