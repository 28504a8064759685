import copy
import inspect
import os
import pickle
from collections import Counter
from functools import partial
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from harness import DEVICE, error
from models import CLASSES, FAMILIES, batch, results, same, tiny

import rooftile
from rooftile.integrations.transformers import head, layers, rotary

OPS = {
    "head": (head, ["linear_cross_entropy"]),
    "loss": (head, ["cross_entropy"]),
    "norm": (layers, ["rms_norm", "rms_norm_and_input", "add_rms_norm"]),
    "residual": (layers, ["add_rms_norm"]),
    "mlp": (layers, ["swiglu", "geglu"]),
    "rope": (rotary, ["rope"]),
}
EVERYTHING = {"head": 1, "norm": 5, "residual": 2, "mlp": 2, "rope": 2}


@pytest.fixture
def calls(monkeypatch):
    """How often each part's op has run."""
    seen = Counter()

    def spy(part, function, *args, **kwargs):
        seen[part] += 1
        return function(*args, **kwargs)

    for part, (module, names) in OPS.items():
        for name in names:
            monkeypatch.setattr(module, name, partial(spy, part, getattr(module, name)))
    return seen


def patched(model, **options):
    rooftile.patch(model, **options)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("error:rooftile")
def test_loss_and_gradients(family, kernels, calls):
    model = tiny(family)
    expected, keys = results(model), list(model.state_dict())
    report = rooftile.patch(model)
    same(results(model), expected)
    assert calls == Counter(entry.part for entry in report.patched)
    assert set(calls) == set(FAMILIES[family][1].split()), report
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    "changes",
    [
        {"num_items_in_batch": 23},
        {"num_items_in_batch": torch.tensor(23)},
        {"shift_labels": batch()["labels"].flip(1)},
        {"logits_to_keep": 3, "labels": batch(3)["input_ids"]},
        {"return_dict": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_losss_keywords(changes, calls):
    same(results(patched(tiny()), **changes), results(tiny(), **changes))
    assert calls == EVERYTHING


def test_other_instances_and_unpatch(calls):
    model, other = tiny(), tiny()
    attributes, signature = [set(vars(m)) for m in model.modules()], inspect.signature(model.forward)
    assert rooftile.patch(model) == rooftile.patch(model)
    assert list(inspect.signature(model.forward).parameters) == list(signature.parameters)
    expected = results(other)
    assert not calls
    results(model)
    assert calls == EVERYTHING
    rooftile.unpatch(model)
    same(results(model), expected, 0)
    assert calls == EVERYTHING
    assert [set(vars(m)) - {"_output_capturing_hooks_installed"} for m in model.modules()] == attributes


def test_unpatch_under_anothers_wrapper(calls):
    model = patched(tiny())
    model.forward = partial(torch.autocast(DEVICE.type, enabled=False)(model.forward))
    rooftile.unpatch(model)
    same(results(model), results(tiny()), 0)
    assert not calls


def test_parts_can_be_left_out(calls):
    same(results(patched(tiny(), head=False, rope=False)), results(tiny()))
    assert set(calls) == {"norm", "residual", "mlp"}


def test_evaluation_and_generation(calls):
    plain, model = tiny().eval(), patched(tiny()).eval()
    expected = plain(**batch())
    assert torch.equal(model(**batch()).logits, expected.logits)
    prompts = batch()["input_ids"]
    assert torch.equal(*(m.generate(prompts, max_new_tokens=4, do_sample=False) for m in (model, plain)))
    assert calls == {"loss": 1}
    for output in model(**batch(), skip_logits=True), patched(model, skip_eval_logits=True)(**batch()):
        assert output.logits is None
        torch.testing.assert_close(output.loss, expected.loss)
    assert model.train()(**batch()).logits is None
    torch.testing.assert_close(model(**batch(), skip_logits=False).logits, expected.logits)
    torch.testing.assert_close(model(prompts).logits, expected.logits)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_duplicate_runs_on_its_own_parameters(duplicate, calls):
    model = patched(tiny())
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    same(results(twin), results(tiny()))
    assert calls == EVERYTHING


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant, calls):
    model = patched(tiny())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    same(results(model), results(tiny()))
    assert calls["rope"] == calls["residual"] == 4


@pytest.mark.parametrize(("autocast", "recompute"), [(True, True), (True, False), (False, True)])
def test_bf16(autocast, recompute, kernels):
    def run(model):
        if not autocast:
            return results(model.bfloat16())
        return results(model, torch.autocast(DEVICE.type, torch.bfloat16)(model))

    exact, theirs, ours = results(tiny()), run(tiny()), run(patched(tiny(), recompute_activation=recompute))
    for name in exact.keys() - {"loss"}:
        assert error(ours[name], exact[name].double()) <= 2 * error(theirs[name], exact[name].double()), name
    assert error(ours["loss"], exact["loss"].double()) < 2**-8


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_compiles_whole(family, kernels):
    model, names = patched(tiny(family), recompute_activation=family == "Gemma2"), set()

    def backend(graph, inputs):
        names.update(str(node.target) for part in graph.modules() for node in part.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    same(results(model, torch.compile(model, fullgraph=True, backend=backend)), results(tiny(family)))
    assert {
        f"rooftile.{op}.default" for op in ("linear_cross_entropy", "rms_norm_forward", "glu_forward", "rope")
    } <= names


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"target_modules": "all-linear"}, "head"),
        ({"target_modules": ["gate_proj", "lm_head"]}, "loss"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}, "loss"),
    ],
    ids=["layers", "head", "saved"],
)
def test_lora(patch_first, options, loss, calls):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False, **options))

    model = adapted(patched(tiny())) if patch_first else patched(adapted(tiny()))
    same(results(model), results(adapted(tiny())))
    assert calls == Counter(
        {"norm": 5, "residual": 2 * ("modules_to_save" not in options), "mlp": 2, "rope": 2, loss: 1}
    )


@pytest.mark.parametrize(("family", "options"), [("Llama", {"mlp_bias": True}), ("Gemma2", {}), ("Phi3", {})])
def test_recomputing_the_activation(family, options, kernels):
    def run(**switches):
        model, saved = patched(tiny(family, **options), **switches), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel() == 2 * 7 * 48) or x, lambda x: x
        ):
            return results(model), sum(saved)

    (found, fewer), (_, more) = run(recompute_activation=True), run(recompute_activation=False)
    same(found, results(tiny(family, **options)))
    assert (fewer, more) == (4, 6)


def test_a_resized_head(calls):
    def resized(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(CLASSES + 3, mean_resizing=False)
        return model

    same(results(resized(patched(tiny()))), results(resized(tiny())))
    assert calls == EVERYTHING


def test_a_hook_on_the_head(calls):
    plain, model = tiny(), patched(tiny())
    for each in plain, model:
        each.lm_head.register_forward_hook(lambda module, inputs, output: output * 3)
    same(results(model), results(plain))
    assert "head" not in calls


def test_hooks_see_tensors_and_never_the_residuals_stand_in(kernels, calls):
    plain, model = tiny(), patched(tiny())
    for each in plain, model:
        each.model.layers[0].post_attention_layernorm.register_forward_pre_hook(lambda _, x: x[0].clone().mul_(2))
    same(results(model), results(plain))
    assert calls["residual"] == 1
    found, expected = (each(**batch(), output_hidden_states=True).hidden_states for each in (model, plain))
    torch.testing.assert_close(found, expected)


def _adds_in_place(self, h, **_):
    h += self.mlp(self.input_layernorm(h))
    return h + self.self_attn(self.post_attention_layernorm(h))


def _changes_a_branch_after_adding_it(self, h, **_):
    branch = self.mlp(self.input_layernorm(h))
    h = h + branch
    branch.mul_(2)
    return h + self.self_attn(self.post_attention_layernorm(h))


def _has_an_untried_path(self, h, encoded=None, **_):
    h = h + self.mlp(self.input_layernorm(h))
    return h if encoded is None else h + self.self_attn(h, encoded)


@pytest.mark.parametrize("forward", [_adds_in_place, _changes_a_branch_after_adding_it, _has_an_untried_path])
def test_residuals_of_other_forms_are_skipped(forward, monkeypatch):
    model = tiny()
    monkeypatch.setattr(type(model.model.layers[0]), "forward", forward)
    assert [entry.part for entry in rooftile.patch(model).skipped] == ["residual"] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z + 1,
        lambda z: z.float()[..., :],
        lambda z: torch.clamp(z, max=0.1),
        lambda z: z * -2,
        lambda z: z.mul_(2),
    ],
)
def test_a_model_that_uses_its_logits(use):
    plain, model = tiny("Gemma2"), patched(tiny("Gemma2"))
    for each in plain, model:
        each.loss_function = partial(lambda loss, z, *args, **kwargs: loss(use(z), *args, **kwargs), each.loss_function)
    with pytest.warns(UserWarning, match="uses its logits"):
        same(results(model), results(plain))


def test_layers_of_other_formulas_are_skipped(monkeypatch):
    model = tiny(hidden_act="gelu")
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x, forward=norm.forward: forward(self, x))
    monkeypatch.setattr(type(model.model.rotary_emb), "forward", lambda self, x, at: (torch.rand(1, 5, 16),) * 2)
    report = rooftile.patch(model)
    assert [entry.part for entry in report.patched] == ["head"]
    assert "skipped mlp       2 x LlamaMLP: its results differ" in str(report)
    assert "two equal halves" in str(report)
    original = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: original(self, x - x.mean(-1, keepdim=True)))
    assert "5 x LlamaRMSNorm: its results differ" in str(rooftile.patch(model))


def test_a_model_it_cannot_help():
    config = transformers.T5Config(vocab_size=CLASSES, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    assert "does not compute its loss through" in str(rooftile.patch(transformers.T5ForConditionalGeneration(config)))
    assert str(rooftile.patch(torch.nn.Linear(2, 2))).startswith("rooftile has nothing for this model")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        rooftile.patch("gpt2")


def test_the_trainer(tmp_path, calls):
    rows = torch.randint(3, CLASSES, (8, 6))
    data = [{"input_ids": x, "labels": x.where(torch.arange(6) > i % 4, -100)} for i, x in enumerate(rows)]

    def train(model):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
        arguments = transformers.TrainingArguments(
            tmp_path, learning_rate=0.1, report_to=[], disable_tqdm=True, **options
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, compute_metrics=lambda p: {"top": p.predictions.max()}
        )
        loss, metrics = trainer.train().training_loss, trainer.evaluate(data)
        trainer.save_model()
        weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        return weights | {"figures": torch.tensor([loss, metrics["eval_loss"], metrics["eval_top"]])}

    same(train(patched(tiny())), train(tiny()))
    assert calls["head"] == 4


def test_real_weights_on_real_text(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs a download")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).train()
    except OSError:
        pytest.skip(f"cannot download {name}")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["if"], return_tensors="pt").input_ids.to(DEVICE)
    with torch.no_grad():
        expected = model(tokens, labels=tokens).loss
        assert expected < 4
        assert error(patched(model)(tokens, labels=tokens).loss, expected.double()) < 1e-5
    assert calls == {"head": 1, "norm": 61, "residual": 30, "mlp": 30, "rope": 30}
