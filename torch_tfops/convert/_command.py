"""``python -m torch_tfops convert MODEL FOLDER``."""

import argparse
import runpy
import time
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from torch_tfops.convert._model import Model

_SOURCE, _STATE = "model.py", "state_dict.pt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        help="a SavedModel, a .keras or .h5 file, or a .pb, .pbtxt or .meta graph",
    )
    add("folder", type=Path, help=f"where to write {_SOURCE} and {_STATE}")
    add("--signature", default="serving_default", help="of a SavedModel")
    add("--inputs", nargs="+", default=[], metavar="TENSOR", help="a graph's inputs, or later ones")
    add("--outputs", nargs="+", default=[], metavar="TENSOR", help="of a graph")
    add("--checkpoint", metavar="PREFIX", help="the variables of a graph")
    add("--training", action="store_true", help="trace a Keras model for training")
    add("--sample", type=Path, metavar="NPZ", help="inputs to compare on, by name; default: random")
    add("--ops", type=Path, metavar="PY", help="a file of yours that registers ops")


def run(folder: Path, sample: Path | None, ops: Path | None, **source: Any) -> None:
    try:
        _convert(folder, sample, ops, source)
    except (OSError, ValueError, TypeError, NotImplementedError, ModuleNotFoundError) as error:
        raise SystemExit(str(error)) from None


def _convert(folder: Path, sample: Path | None, ops: Path | None, options: dict[str, Any]) -> None:
    start = time.perf_counter()

    def report(step: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {step}", flush=True)

    if taken := [str(folder / name) for name in (_SOURCE, _STATE) if (folder / name).exists()]:
        raise FileExistsError(
            f"convert: {taken[0]!r} exists, and may hold your edits. Move it first."
        )
    given = {} if sample is None else _read_sample(sample)
    report("Importing TensorFlow")
    from torch_tfops.convert._pipeline import instantiate, translate  # isort: skip
    from torch_tfops.convert._comparison import Comparison, NoSampleError

    if ops is not None:
        runpy.run_path(str(ops))
    report(f"Loading {options['model']}")
    model = _load(**options)
    source, state = translate(model, report)
    comparison = Comparison(model, given)
    report(f"Writing {folder / _SOURCE} and {folder / _STATE}")
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / _STATE)
    (folder / _SOURCE).write_text(source, encoding="utf-8")

    report("Comparing what was written with TensorFlow")
    written = (folder / _SOURCE).read_text(encoding="utf-8"), torch.load(folder / _STATE)
    try:
        error = comparison.largest_error(instantiate(*written))
    except NoSampleError as reason:
        report(f"NOT compared, since TensorFlow refused the sample inputs: {reason}")
        raise SystemExit("convert: the model is written, but unchecked. Try --sample.") from None
    if error > comparison.tolerance:
        report("The results differ. Comparing node by node")
        raise SystemExit(
            f"convert: the results are not TensorFlow's. {comparison.first_difference()}"
        )
    report(f"The results match, to {error:.1g} of their largest value")


def _read_sample(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, BadZipFile):
        raise ValueError(f"convert: {str(path)!r} is damaged, or is not from numpy.savez") from None


def _load(
    model: Path,
    signature: str,
    inputs: list[str],
    outputs: list[str],
    checkpoint: str | None,
    training: bool,
) -> Model:
    from torch_tfops.convert._reading import files, functions

    is_keras = model.suffix in (".keras", ".h5", ".hdf5") or (model / "config.json").exists()
    is_keras = is_keras and not (model / "saved_model.pb").exists()
    is_graph = model.suffix in (".pb", ".pbtxt", ".meta") and model.stem != "saved_model"
    if training and not is_keras:
        raise ValueError("convert: --training is for Keras files. A graph's mode is already fixed.")
    if (outputs or checkpoint) and not is_graph:
        raise ValueError("convert: --outputs and --checkpoint are for .pb, .pbtxt and .meta graphs")
    if signature != "serving_default" and (is_keras or is_graph):
        raise ValueError("convert: --signature is for SavedModels")
    if is_graph:
        return files.graph_def(
            model, inputs, outputs[0] if len(outputs) == 1 else outputs, checkpoint, ()
        )
    if is_keras:
        return functions.keras_model(functions.load_keras(model), training, None).taking(inputs)
    return files.saved_model(model, signature).taking(inputs)
