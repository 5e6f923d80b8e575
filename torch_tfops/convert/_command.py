"""``python -m torch_tfops convert MODEL FOLDER``."""

import argparse
import contextlib
import runpy
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from torch_tfops.convert._model import Model

_SOURCE, _STATE = "model.py", "state_dict.pt"
# What a user's file imports from these must not replace Keras's own layer or function of that name.
_LIBRARIES = "keras", "tf_keras", "tensorflow", "numpy", "scipy", "torch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a SavedModel, a Keras file or a graph, or an archive of one")
    add("folder", type=Path, help=f"where to write {_SOURCE} and {_STATE}")
    add("--signature", default="serving_default", help="of a SavedModel")
    add("--inputs", nargs="+", default=[], metavar="TENSOR", help="a graph's inputs, or later ones")
    add("--outputs", nargs="+", default=[], metavar="TENSOR", help="of a graph")
    add("--checkpoint", metavar="PREFIX", help="the variables of a graph")
    add("--training", action="store_true", default=None, help="start in training mode")
    add("--true-gradients", action="store_true", help="differentiate through custom gradients")
    add("--code", type=Path, metavar="PY", help="a file of yours with Keras layers, or build_model")
    add("--trust-code", action="store_true", help="run the Python code that a Keras file holds")
    add("--ops", type=Path, metavar="PY", help="a file of yours that registers ops")
    add("--sample", type=Path, metavar="NPZ", help="inputs to compare on, by name; default: random")
    add("--no-check", dest="check", action="store_false", help="do not compare with TensorFlow")


def run(**options: Any) -> list[Any]:
    """Returns the check's verdict for each mode."""
    try:
        return _convert(argparse.Namespace(**options))
    except (OSError, ValueError, TypeError, NotImplementedError, ModuleNotFoundError) as error:
        raise SystemExit(str(error)) from None


def _convert(options: argparse.Namespace) -> list[Any]:
    start, folder = time.perf_counter(), options.folder

    def report(step: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {step}", flush=True)

    if taken := [str(folder / name) for name in (_SOURCE, _STATE) if (folder / name).exists()]:
        raise FileExistsError(
            f"convert: {taken[0]!r} exists, and may hold your edits. Move it first."
        )
    given = {} if options.sample is None else _read_sample(options.sample)
    report("Importing TensorFlow")
    from torch_tfops.convert._pipeline import instantiate, translate  # isort: skip
    from torch_tfops.convert import _cutting
    from torch_tfops.convert._checking.comparison import compare, require_known_inputs

    _run_file(options.ops)
    with _loaded(options, report) as model:
        cut = _cutting.cut(model)
        model = model if cut is None else cut.model
        source, state = translate(model, report)
        require_known_inputs(model, cut, given)
        if cut is not None:
            cut.save(folder)
            report(cut.description(folder))
        report(f"Writing {folder / _SOURCE} and {folder / _STATE}")
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / _STATE)
        (folder / _SOURCE).write_text(source, encoding="utf-8")
        if not options.check:
            return []
        report("Comparing what was written with TensorFlow")
        written = (folder / _SOURCE).read_text(encoding="utf-8"), torch.load(folder / _STATE)
        verdicts = compare(model, instantiate(*written), given, cut, folder)
    for verdict in verdicts:
        report(str(verdict))
    if any(verdict.doubt is not None for verdict in verdicts):
        raise SystemExit("convert: the model is written, but unchecked. Try --sample.")
    return verdicts


def _read_sample(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, BadZipFile):
        raise ValueError(f"convert: {str(path)!r} is damaged, or is not from numpy.savez") from None


def _run_file(path: Path | None) -> dict[str, Any]:
    """It may import the files beside it, as a script can."""
    if path is None:
        return {}
    sys.path.append(str(path.absolute().parent))
    return runpy.run_path(str(path))


def _custom_objects(names: dict[str, Any]) -> dict[str, Any]:
    """A file's classes and functions, and its dict `custom_objects`, for any other names."""
    own = {
        name: value
        for name, value in names.items()
        if isinstance(value, (type, types.FunctionType))
        and str(value.__module__).partition(".")[0] not in _LIBRARIES
    }
    return own | dict(names.get("custom_objects", {}))


@contextlib.contextmanager
def _loaded(options: argparse.Namespace, report: Callable[[str], None]) -> Iterator[Model]:
    from torch_tfops.convert._reading import files, keras_models, kinds, modes, sources
    from torch_tfops.convert._reading.kinds import Kind

    report(f"Loading {options.model}")
    with kinds.opened(options.model) as found:
        report(f"Found {found.kind.value}, in {'/'.join(found.path.parts[-2:])}")
        chosen = {"training": options.training, "true_gradients": options.true_gradients}
        for flag, is_given, takers in [
            ("--code", options.code, [Kind.KERAS, Kind.WEIGHTS]),
            ("--outputs", options.outputs, [Kind.GRAPH]),
            ("--checkpoint", options.checkpoint, [Kind.GRAPH]),
            ("--signature", options.signature != files.DEFAULT_SIGNATURE, [Kind.SAVED_MODEL]),
        ]:
            if is_given and found.kind not in takers:
                raise ValueError(
                    f"convert: {flag} is for {takers[0].value}, not {found.kind.value}"
                )
        if found.kind is Kind.GRAPH:
            outputs = options.outputs[0] if len(options.outputs) == 1 else options.outputs or None
            model = files.graph_def(
                found.path, options.inputs or None, outputs, options.checkpoint, ()
            )
            report(f"Its inputs are {model.inputs}, and its outputs are {model.results}")
            yield modes.configured(model, **chosen)
        elif found.kind is Kind.SAVED_MODEL:
            with sources.saved_model(found, options.signature, options.training) as model:
                yield modes.configured(model, **chosen).taking(options.inputs)
        else:
            code = _run_file(options.code)
            loaded = sources.keras_object(found, _custom_objects(code), options.trust_code)
            signature = code.get("input_signature")
            if signature is None and not getattr(loaded, "inputs", None):
                raise ValueError(
                    "convert: this model does not know its inputs. In the file of --code, set "
                    "`input_signature = [tf.TensorSpec(...)]`."
                )
            model = keras_models.keras_model(loaded, bool(options.training), signature)
            yield modes.configured(model, **chosen).taking(options.inputs)
