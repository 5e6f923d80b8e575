import sys

import pytest

from torch_tfops.__main__ import _main

pytest.importorskip("tensorflow")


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
