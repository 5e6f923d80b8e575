import argparse
import importlib
import os
import warnings

FAMILIES = {
    "segment": "segment.cpu",
    "segment_gather": "segment.gather_cpu",
    "pooling": "pooling.cpu",
    "batch_norm": "batch_norm.cpu",
    "elementwise": "elementwise.cpu",
    "parallel_for": "parallel_for.cpu",
    "tensor_array": "tensor_array.cpu",
    "pyg": "pyg.cpu",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time torch_tfops beside its peers.")
    parser.add_argument("--family", choices=FAMILIES, help="default: all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()

    # TensorFlow reads these when it is imported.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="2")
    warnings.filterwarnings("ignore", "index_reduce|Sparse CSR")
    for family in [options.family] if options.family else FAMILIES:
        importlib.import_module(f"benchmarks.{FAMILIES[family]}").run(options.k, options.rounds)


main()
