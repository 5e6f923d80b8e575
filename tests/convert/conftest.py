import sys

import pytest

from torch_tfops.__main__ import _main

tf = pytest.importorskip("tensorflow")


@pytest.fixture(autouse=True)
def _no_global_seed():
    """One that an earlier test set would be written into this test's random ops."""
    tf.random.set_seed(None)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `convert` in `tmp_path`. Returns what it prints, and the message that it exits with."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["tfops", "convert", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        try:
            _main()
        except SystemExit as error:
            return capsys.readouterr().out, error.code
        return capsys.readouterr().out, None

    return run
