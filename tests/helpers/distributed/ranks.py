"""Runs a test on every rank of a few gloo processes, which talk over loopback and are reused."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist

_TIMEOUT = datetime.timedelta(minutes=5)
_GRACE_SECONDS = 3


def on_ranks(*shape):
    """Makes `test(mesh, ...)` run on a mesh of this shape. Its other arguments must pickle."""

    def decorate(test):
        @functools.wraps(test)
        def send(ranks, **arguments):
            ranks(torch.Size(shape).numel()).run(test.__module__, test.__name__, shape, arguments)

        mesh, *others = inspect.signature(test).parameters.values()
        send.__signature__ = inspect.Signature([mesh.replace(name="ranks"), *others])
        return send

    return decorate


class Ranks:
    def __init__(self, count, store):
        context = multiprocessing.get_context("forkserver")  # which imports these only once
        context.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo", "pytest"])
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, count, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, *request):
        for pipe in self.pipes:
            pipe.send(request)
        waiting, failures = list(self.pipes), []
        # A rank that fails may leave the others waiting for it.
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, _GRACE_SECONDS if failures else None)
        ):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failures += pipe.recv()
                except EOFError:
                    failures.append(f"rank {self.pipes.index(pipe)} died")
        if failures:
            self.stop()
            pytest.fail(failures[0], pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def _serve(rank, count, store, pipe):
    from torch.distributed.device_mesh import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(store, count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_TIMEOUT)
    mesh_of = functools.cache(functools.partial(init_device_mesh, "cpu"))
    while True:
        module, name, shape, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(mesh_of(shape), **arguments)
            pipe.send([])
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send([f"on rank {rank}:\n{traceback.format_exc()}"])
