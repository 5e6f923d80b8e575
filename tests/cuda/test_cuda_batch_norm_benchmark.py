import importlib
from pathlib import Path


def test_the_gpu_benchmark_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    benchmark = importlib.import_module("benchmarks.batch_norm_cuda")
    benchmark.main(["--device=cpu", "--scale=0.03", "--rounds=1", "-k=14x14"])
    output = capsys.readouterr().out
    assert output.count("| NHWC 1x14x14x512, ") == 4
    assert output.count("- Speed over") == 4
