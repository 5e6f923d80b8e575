"""The attention layers and GINEConv in half precision, and transformed, compiled or exported."""

import io

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.pyg.attention import ATTENTION, LAYERS, both, each_layer, sample
from tests.helpers.pyg.graphs import EDGES, NODES, assert_all_agree, edges, features


@each_layer
def test_half_precision(name):
    layers = [layer.float() for layer in both(name, edge_dim=2)]
    x, graph, rows = (x.detach().float() / 4 if x.is_floating_point() else x for x in sample())
    exact = layers[0](x, graph, rows)

    def check(*arguments):
        theirs, ours = (layer(*arguments) for layer in layers)
        assert ours.dtype == theirs.dtype
        assert_close(ours.float(), exact, rtol=0, atol=exact.abs().max().item() / 2**5)

    with torch.autocast("cpu", torch.bfloat16):
        check(x, graph, rows)
    layers = [layer.bfloat16() for layer in layers]
    check(x.bfloat16(), graph, rows.bfloat16())


@each_layer
def test_higher_derivatives_forward_mode_and_vmap(name):
    (theirs, ours), (x, graph, rows) = both(name, edge_dim=2), sample()
    parameters = dict(theirs.named_parameters())

    def loss(layer):
        return lambda x, state, graph=graph: (
            functional_call(layer, state, (x, graph, rows)).sin().sum()
        )

    def curvature(layer):
        (slope,) = torch.autograd.grad(loss(layer)(x, parameters), x, create_graph=True)
        inputs = x, rows, *parameters.values()
        return torch.autograd.grad(slope.square().sum(), inputs, materialize_grads=True)

    assert_close(curvature(ours), curvature(theirs))
    point, direction = (x, parameters), (x.cos(), {k: v.cos() for k, v in parameters.items()})
    assert_close(*(jvp(grad(loss(layer), (0, 1)), point, direction) for layer in (ours, theirs)))
    xs, graphs = features(3, NODES), torch.stack([edges() for _ in range(3)])
    for dim, batch in (None, graph), (0, graphs):
        each = [
            grad(loss(theirs))(xs[i], parameters, batch if dim is None else batch[i])
            for i in range(3)
        ]
        assert_close(
            vmap(grad(loss(ours)), (0, None, dim))(xs, parameters, batch), torch.stack(each)
        )
    assert ours.to("meta")(*(x.to("meta") for x in sample())).shape == theirs(*sample()).shape


def slowly(name, *rest):
    return pytest.param(name, *rest, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("GINEConv", "aot_eager"),
        *(slowly(name, "aot_eager") for name in ATTENTION),
        *(slowly(name, "inductor") for name in LAYERS),
    ],
)
def test_one_compiled_graph_serves_every_size(name, backend):
    theirs, ours = both(name, edge_dim=2)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for nodes, count, stance in (NODES, EDGES, "default"), (12, 31, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_all_agree([theirs, compiled], *sample(nodes, count))


@pytest.mark.parametrize("name", [slowly(name) for name in LAYERS])
def test_a_layer_in_a_compiled_loop(name):
    theirs, ours = both(name, edge_dim=2)
    (x, graph, rows), weights = sample(), [list(layer.parameters()) for layer in (ours, theirs)]
    xs = torch.stack([x, x.cos()]).detach()
    torch.compiler.reset()
    loop = torch.compile(tfops.map_fn, fullgraph=True, backend="aot_eager")
    outs = (
        loop(lambda x: ours(x, graph, rows), xs),
        torch.stack([theirs(x, graph, rows) for x in xs]),
    )
    assert_close(*outs)
    losses = [out.sin().sum() for out in outs]
    assert_close(
        *(
            torch.autograd.grad(*pair, materialize_grads=True)
            for pair in zip(losses, weights, strict=True)
        )
    )


@pytest.mark.parametrize("name", [slowly(name) for name in ATTENTION])
def test_attention_weights_leave_a_compiled_graph(name):
    theirs, ours = both(name)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_all_agree([theirs, compiled], *sample()[:2], return_attention_weights=True)


@pytest.mark.parametrize(
    ("name", "strict"),
    [slowly(name, strict) for name in LAYERS for strict in (False, True)],
)
def test_export(name, strict):
    (theirs, ours), file = both(name, edge_dim=2), io.BytesIO()
    nodes, count = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = {0: nodes}, {1: count}, {0: count}
    program = torch.export.export(ours, sample(), dynamic_shapes=shapes, strict=strict)
    assert not any(str(node.target).startswith("tfops._") for node in program.graph.nodes)
    torch.export.save(program, file)
    assert_all_agree([theirs, torch.export.load(file).module()], *sample(12, 31))
    if not strict:
        assert_all_agree([theirs, tfops.export.lower(program).module()], *sample(12, 31))
