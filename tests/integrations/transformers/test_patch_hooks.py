"""Hooks get tensors, and never our stand-ins."""

import pytest
import torch
from models import EVERYTHING, batch, patched, results, same, tiny
from torch.nn.modules import module as every_module

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:rooftile")


def test_hooks_see_tensors_and_never_the_residuals_stand_in(calls):
    plain, model = tiny(), patched(tiny())
    for each in plain, model:
        each.model.layers[0].post_attention_layernorm.register_forward_pre_hook(lambda _, x: x[0].clone().mul_(2))
    same(results(model), results(plain))
    assert calls["residual"] == 1
    found, expected = (each(**batch(), output_hidden_states=True).hidden_states for each in (model, plain))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.filterwarnings("ignore:For backward hooks", "ignore:Full backward hook")
def test_a_process_wide_hook_sees_what_it_would_unpatched(kind, patch_first, monkeypatch, calls):
    # PyTorch remembers the kind of the first backward hook.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)

    def watch(model, prepare):
        seen = []

        def hook(module, *values):
            if module is not model:
                seen.append((type(module), [type(x) for x in torch.utils._pytree.tree_leaves(values)]))

        with getattr(every_module, f"register_module_{kind}")(hook):
            return results(prepare(model)), seen

    model = patched(tiny()) if patch_first else tiny()
    found, seen = watch(model, (lambda m: m) if patch_first else patched)
    expected, seen_unpatched = watch(tiny(), lambda m: m)
    same(found, expected)
    assert seen == seen_unpatched
    assert (calls["norm"], calls["loss"]) == (5, 1)
    calls.clear()
    results(model)
    assert calls == EVERYTHING


def test_a_hook_on_a_module_that_holds_the_head(calls):
    model, seen = patched(tiny("Bert", is_decoder=True)), []
    assert model(**batch()).logits is None
    model.cls.register_forward_hook(lambda module, inputs, output: seen.append(type(output)))
    results(model)
    assert (seen, calls["head"], calls["loss"]) == ([torch.Tensor], 1, 1)
