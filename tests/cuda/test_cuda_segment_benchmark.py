import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_runs_on_the_cpu():
    options = ["--device=cpu", "--scale=0.002", "--rounds=1", "-k=into 16,"]
    command = [sys.executable, "-m", "benchmarks.segment_cuda", *options]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "| max 1000x32 into 16, uniform |" in output
    # Rows of 32 bfloat16 are not wide, so only float32 is compared with a copy.
    assert output.count("- Speed over") == 3 + 2
