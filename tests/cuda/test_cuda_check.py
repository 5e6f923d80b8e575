"""The logic of scripts/gpu-check, on stand-ins for its jobs."""

import runpy
import signal
import tarfile
import types
from pathlib import Path

import pytest

from benchmarks.__main__ import CUDA_FAMILIES

ROOT = Path(__file__).parents[2]
NAMES = runpy.run_path(str(ROOT / "scripts/gpu-check"))
check = types.SimpleNamespace(**NAMES)
FOR_EVER = "exec sleep 1000"


def shell(name, script, has_cases=False, **options):
    return check.Job(name, ["sh", "-c", script], has_cases=has_cases, **options)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the script with a list of jobs for each stage. Returns its status and its summary."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def call(*arguments, **jobs):
        stages = {name: [check.Step([job]) for job in listed] for name, listed in jobs.items()}
        monkeypatch.setitem(check.main.__globals__, "stages", lambda logs: stages)
        status = check.main([*arguments, f"--output={tmp_path / 'out'}"])
        return status, (tmp_path / "out/summary.txt").read_text()

    yield call
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_one_failure_hides_no_other_and_two_files_are_left(run, tmp_path):
    status, summary = run(
        build=[shell("build", "echo built")],
        first=[shell("crash", "echo its last words; exit 3"), check.Job("absent", ["./no-tool"])],
        second=[shell("table", "echo '| row |'; echo noise", shown=r"\|")],
    )
    assert status == 1
    for part in "crash: FAILED (status 3)", "its last words", "table: passed", "| row |":
        assert part in summary
    assert "noise" not in summary
    assert summary.endswith("FAILED: crash, absent\n")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"summary.txt", "logs.tar.gz"}
    with tarfile.open(tmp_path / "out/logs.tar.gz") as archive:
        assert archive.extractfile("logs/table.log").read() == b"| row |\nnoise\n"


@pytest.mark.parametrize(
    ("arguments", "ran"), [([], "build a b"), (["b"], "build b"), (["b", "--no-build"], "b")]
)
def test_a_stage_runs_alone_after_the_build(run, arguments, ran):
    status, summary = run(*arguments, **{name: [shell(name, ":")] for name in ("build", "a", "b")})
    assert [line[3:] for line in summary.splitlines() if line.startswith("##")] == ran.split()
    assert (status, summary.splitlines()[-1]) == (0, "All passed.")


def test_nothing_runs_on_an_old_library_after_a_failed_build(run):
    status, summary = run(build=[shell("build", "false")], parity=[shell("parity", ":")])
    assert (status, "## parity: not run" in summary) == (1, True)


def test_a_job_that_hangs_is_cut_off_and_the_next_one_runs(run):
    _, summary = run("--seconds=1", stage=[shell("hang", FOR_EVER), shell("next", ":")])
    assert "hang: FAILED (out of time)" in summary
    assert "\nnext: " in summary


def test_a_job_that_is_cut_off_names_what_ran_and_what_had_failed(run):
    events = r"running\ta\nFAILED\ta\twrong\nrunning\tb\npassed\tb\nrunning\tc\n"
    script = f"printf '{events}'; kill -TERM $PPID; {FOR_EVER}"
    status, summary = run(first=[shell("job", script, True)], second=[shell("later", ":")])
    assert "1 passed, 0 skipped, 1 failed\n  still running: c\n  failed: a: wrong\n" in summary
    assert (status, "## second: not run" in summary) == (1, True)


def test_a_job_that_skips_everything_fails(run):
    _, summary = run(stage=[shell("job", r"printf 'skipped\ta\n'", True)])
    assert "job: FAILED (no case ran)" in summary


TESTS = """
import faulthandler, sys, time, types, pytest

start_timer, timer = faulthandler.dump_traceback_later, {}
faulthandler.dump_traceback_later = lambda seconds, **options: timer.update(options)

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])

def test_wrong(device):
    assert [1, 2] == [1, 3]

def test_breaks_the_context(device):
    def synchronize():
        raise RuntimeError("illegal access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_hangs(device):
    start_timer(0.01, **timer)
    time.sleep(1000)

def test_in_a_fresh_process(device):
    assert "torch" not in sys.modules
"""


def test_no_test_takes_the_later_ones_with_it(run, tmp_path):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import no_such_module")
    options = "--cuda-only", f"--rootdir={tmp_path}", "-pxdist.plugin"
    command = check.pytest(1, *options, tmp_path)
    _, summary = run(stage=[check.Job("job", command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})])
    assert "1 passed, 0 skipped, 4 failed" in summary
    assert "test_b.py: E ModuleNotFoundError" in summary
    assert "test_wrong[cuda]: assert [1, 2] == [1, 3]" in summary
    for name in "test_breaks_the_context", "test_hangs":
        assert f"failed: test_a.py::{name}[cuda]: worker" in summary


def test_the_real_stages(tmp_path):
    stages = check.stages(tmp_path)
    assert list(stages) == ["build", "parity", "benchmarks", "tests", "sanitizers"]
    words = {word for step in stages["benchmarks"] for word in step.jobs[0].command}
    families = {word.partition("=")[2] for word in words if word.startswith("--family")}
    assert families == set(CUDA_FAMILIES)


def test_the_sanitizers_meet_no_graph_capture():
    """They run without torch's memory cache, which a capture needs."""
    texts = {path.name: path.read_text() for path in ROOT.glob("tests/cuda/test_*.py")}
    del texts[Path(__file__).name]
    assert not [
        name for name, text in texts.items() if "mark.kernel" in text and "CUDAGraph" in text
    ]
