from pathlib import Path


def test_the_gpu_benchmark_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import pooling_cuda

    pooling_cuda.main(["--device=cpu", "--scale=0.01", "--rounds=1", "-k=stride 2, backward"])
    output = capsys.readouterr().out
    assert output.count("| max 1x112x112x64 NHWC, window 3, stride 2, backward |") == 2
    assert output.count("- Speed over") == 4
