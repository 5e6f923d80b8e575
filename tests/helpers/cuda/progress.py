"""The pytest plugin of scripts/gpu-check, for runs with xdist's workers.

It prints each test's start and outcome at once, so that a run that is cut off has told them. A
worker ends if its test hangs or breaks the GPU's context, and xdist then starts a fresh one.
"""

import collections
import faulthandler
import itertools
import os
import sys
import textwrap

import pytest

TEST_SECONDS = 150


def pytest_addoption(parser):
    parser.addoption("--cuda-only", action="store_true", help="only tests whose device is CUDA")


def pytest_configure(config):
    config.pluginmanager.register(Worker() if hasattr(config, "workerinput") else Controller())


class Controller:
    def pytest_runtest_logstart(self, nodeid):
        print(f"running\t{nodeid}")

    def pytest_runtest_logreport(self, report):
        if not report.passed or report.when == "call":
            self.tell(report)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.tell(report)

    def tell(self, report):
        if not report.failed:
            return print(f"{report.outcome}\t{report.nodeid}")
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
        print(f"FAILED\t{report.nodeid}\t{' '.join(message.split())[:300]}")
        print(textwrap.indent(f"{report.longreprtext}\n{report.capstderr}", "  "))


class Worker:
    def __init__(self):
        self.stderr = os.dup(2)  # before a test's output is captured

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        if config.getoption("cuda_only"):
            items[:] = filter(_is_on_cuda, items)
        # Every test's first case comes before any second one, in case time runs out.
        turns = collections.defaultdict(itertools.count)
        items.sort(key=lambda item: next(turns[item.nodeid.partition("[")[0]]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        faulthandler.dump_traceback_later(TEST_SECONDS, file=self.stderr, exit=True)
        result = yield
        if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
            try:
                cuda.synchronize()
            except RuntimeError as error:  # every later test would fail too
                os.write(self.stderr, f"{item.nodeid} broke the context: {error}\n".encode())
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result


def _is_on_cuda(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value == "cuda" for value in values)
