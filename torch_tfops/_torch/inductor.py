"""Runs Inductor with one more pass, through its own hook. Other models' graphs never meet it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from torch_tfops._torch import lazy, rewriting

_HOOK = "joint_custom_post_pass"


class _Passes:
    """The hook holds one pass in torch 2.11, so this runs the user's too."""

    def __init__(self, theirs: Any, rules: rewriting.Rules) -> None:
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] * bool(theirs)
        self.rules = rules

    def __call__(self, graph: Graph) -> None:
        for each in self.theirs:
            each(graph)
        rewriting.notice_compilers()
        rewriting.apply(graph, self.rules, asked=True)

    def uuid(self) -> Any:
        """Joins the cache's key. None turns the cache off, as a hit would explain nothing."""
        keys = [x.uuid() if isinstance(x, lazy.CustomGraphPass) else None for x in self.theirs]
        return (rewriting.rules_key(), *keys) if all(keys) and not rewriting.explains() else None


def settings(mode: str | None, options: dict[str, Any] | None) -> Any:
    """What `torch.compile` makes of these for Inductor. Its `config` has the changes."""
    return lazy.InductorBackend(mode, options, None)


def setting(inductor: Any, name: str) -> Any:
    return inductor.config.get(name, operator.attrgetter(name)(lazy.inductor_config))


def compile_with(
    inductor: Any, rules: rewriting.Rules, module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    lazy.CustomGraphPass.register(_Passes)
    inductor.config[_HOOK] = _Passes(setting(inductor, _HOOK), rules)
    return inductor(module, inputs)


def register(name: str, backend: Callable[..., Any]) -> None:
    """Torch refuses a name twice, and registers one from an entry point once that has loaded."""
    if name not in lazy.backends:
        lazy.register_backend(backend, name=name)
