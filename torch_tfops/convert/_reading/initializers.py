"""What TensorFlow runs after it restores a model: its init op, and its tables' initialisers."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from torch_tfops.convert._reading.subgraphs import Index, node_name

_SIGNATURE = "__saved_model_init_op"
_COLLECTIONS = "saved_model_main_op", "legacy_init_op", "table_initializer"
_FILLING = "InitializeTable", "LookupTableImport"
_READING_ASSETS = {"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"}


def asset_feeds(meta_graph: Any, folder: Path | None) -> dict[str, str]:
    """By a tensor's name, the path of the file in a SavedModel's `assets` that it stands for."""
    assets = list(meta_graph.asset_file_def)
    if not assets and (packed := meta_graph.collection_def.get("saved_model_assets")):
        assets = [AssetFileDef.FromString(x.value) for x in packed.any_list.value]
    if folder is None:
        return {}
    return {x.tensor_info.name: str(folder / Path(x.filename).name) for x in assets}


def steps(meta_graph: Any, index: Index, assets: dict[str, str]) -> list[str]:
    """The ops to run. One that reaches outside is left out, unless a variable depends on it."""
    asset_nodes = set(map(node_name, assets))
    safe = []
    for name in _ungrouped(_init_ops(meta_graph, index), index):
        nodes = index.upstream([name])
        outside = index.reaching_outside(nodes)
        if any(node.name in asset_nodes for node in nodes):
            outside -= _READING_ASSETS
        if not outside:
            safe.append(name)
        elif assigns_variables([name], index):
            raise NotImplementedError(
                f"convert: the model's init op {name!r} sets variables by way of "
                f"{sorted(outside)}. File access and Python callbacks are never run."
            )
    return safe


def assigns_variables(ops: list[str], index: Index) -> bool:
    """Those that hold strings do not count: TF2 keeps the paths of its assets in them."""
    return any(
        ("Assign" in node.op or node.op.startswith(("Scatter", "ResourceScatter")))
        and all(value.type != tf.string.as_datatype_enum for value in node.attr.values())
        for node in index.with_bodies(index.upstream(ops))
    )


def _init_ops(meta_graph: Any, index: Index) -> list[str]:
    if _SIGNATURE in meta_graph.signature_def:
        return [x.name for x in meta_graph.signature_def[_SIGNATURE].outputs.values()]
    for key in _COLLECTIONS:
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    # A bare GraphDef has no collections.
    return [name for name, node in index.nodes.items() if node.op.startswith(_FILLING)]


def _ungrouped(ops: list[str], index: Index) -> list[str]:
    """Replaces each `tf.group` by its members."""
    found: dict[str, None] = {}
    pending = list(ops)
    while pending:
        if (name := node_name(pending.pop())) in index.nodes and name not in found:
            found[name] = None
            pending += index.nodes[name].input if index.nodes[name].op == "NoOp" else []
    return [name for name in found if index.nodes[name].op != "NoOp"]
