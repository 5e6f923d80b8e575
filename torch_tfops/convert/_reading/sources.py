"""From a path to a Model, by the reader for that kind of file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch_tfops.convert._model import Model
from torch_tfops.convert._reading import files, hub, keras_files, kinds
from torch_tfops.convert._reading.kinds import Found, Kind

_LOADERS = {
    Kind.SAVED_MODEL: "from_saved_model",
    Kind.GRAPH: "from_graph_def",
    Kind.KERAS: "from_keras",
    Kind.WEIGHTS: "from_keras",
}


@contextlib.contextmanager
def opened_by(loader: str, path: str | os.PathLike[str]) -> Iterator[Found]:
    with kinds.opened(path) as found:
        if _LOADERS[found.kind] != loader:
            raise ValueError(
                f"convert: {str(path)!r} is {found.kind.value}. Pass it to {_LOADERS[found.kind]}."
            )
        yield found


@contextlib.contextmanager
def saved_model(found: Found, signature: str, training: bool | None) -> Iterator[Model]:
    graphs = files.meta_graphs(found.path)
    is_bare = not files.signatures(graphs) and graphs[0].HasField("object_graph_def")
    if is_bare and signature == files.DEFAULT_SIGNATURE:
        with hub.called_model(found.path, graphs[0], training) as model:
            yield model
    else:
        yield files.saved_model(found.path, graphs, signature)


def keras_object(found: Found, objects: Mapping[str, Any], trust_code: bool) -> Any:
    if found.kind is Kind.WEIGHTS:
        return keras_files.load_weights(found.path, objects)
    return keras_files.load(found.path, objects, trust_code)
