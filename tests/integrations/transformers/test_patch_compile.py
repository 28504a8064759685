"""A patched model under torch.compile."""

import warnings

import accelerate
import pytest
import torch
from harness import DEVICE
from models import batch, patched, results, same, tiny

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_accelerate", "too_large_for_graphs")


@pytest.mark.parametrize("family", ["Llama", pytest.param("Gemma2", marks=pytest.mark.slow)])
def test_compiles_whole(family, kernels):
    model, names = patched(tiny(family, num_hidden_layers=1)), set()

    with_residual = []

    def backend(graph, inputs):
        nodes = [node for part in graph.modules() for node in part.graph.nodes]
        names.update(str(node.target) for node in nodes)
        with_residual.extend(node.args[2] is not None for node in nodes if "rms_norm_forward" in str(node.target))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    same(
        results(model, torch.compile(model, fullgraph=True, backend=backend)),
        results(tiny(family, num_hidden_layers=1)),
    )
    # The norm before the MLP does the addition.
    assert with_residual.count(True) == 1
    assert {
        f"rooftile.{op}.default" for op in ("linear_cross_entropy", "rms_norm_forward", "glu_forward", "rope")
    } <= names


@pytest.mark.filterwarnings("error:rooftile")
def test_compiled_layers_share_a_graph_and_notice_a_change():
    plain, model, graphs = tiny(), patched(tiny()), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    for _ in range(2):
        same(results(model), results(plain))
    assert len(graphs) == 1
    for each in plain, model:
        each.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    with pytest.warns(UserWarning, match="its act_fn has changed"):
        same(results(model), results(plain))


def test_the_compiler_finds_nothing_to_warn_of_in_a_layer(kernels, monkeypatch):
    monkeypatch.setattr("torch._dynamo.utils.warn_once_cache", set())
    model = patched(tiny(num_hidden_layers=1))
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    with warnings.catch_warnings(record=True, action="always") as seen:
        results(model)
    assert [str(x.message) for x in seen if "Dynamo" in str(x.message)] == []


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_layer_fuses_what_an_eager_one_does(compiler, kernels, launches):
    def launched(model):
        launches.clear()
        same(results(model), results(tiny("Qwen3")))
        return sorted((name, sum(map(torch.is_tensor, args))) for name, _, args in launches)

    model = patched(tiny("Qwen3"))
    eager = launched(model)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=compiler)
    assert launched(model) == eager


@pytest.mark.parametrize("child", ["self_attn", "mlp"])
@pytest.mark.thin
def test_a_residual_outlasts_a_break_in_the_graph(child, kernels):
    model = patched(tiny())
    for layer in model.model.layers:
        getattr(layer, child).register_forward_hook(lambda *_: torch._dynamo.graph_break())
        layer.compile(backend="aot_eager")
    same(results(model), results(tiny()))


@pytest.mark.slow
def test_compiles_whole_under_accelerate():
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu").prepare(patched(tiny()))
    output = torch.compile(model, fullgraph=True, backend="eager")(**batch())
    torch.testing.assert_close(output.loss, model(**batch()).loss, rtol=2**-8, atol=0)
    assert output.logits is None
    with pytest.raises(AttributeError, match="skip_logits"):
        output[1].float()
