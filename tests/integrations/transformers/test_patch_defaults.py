"""With default settings, all that a caller can see equals what the unpatched model gives."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import DEVICE, equal, errors, tensor
from models import CLASSES, loaded, ran, same, tiny, trainer

import rooftile
from rooftile.integrations.trainer import RooftileCallback

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:rooftile")


def batch(side="right", lengths=(12, 7, 4), seed=1):
    tokens = torch.randint(3, CLASSES, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens, mask = tokens.to(DEVICE), (mask if side == "right" else mask.flip(1)).to(DEVICE)
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100), "use_cache": False}


def without_labels(inputs):
    return {name: x for name, x in inputs.items() if name != "labels"}


def own_loss(model, inputs):
    return model(**inputs).loss


def results(model, objective, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    loss = objective(model, inputs)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def compare(model, objective=own_loss, inputs=None, **options):
    inputs = inputs or batch()
    expected = results(model, objective, inputs)
    report = rooftile.patch(model, **options)
    same(results(model, objective, inputs), expected)
    return report


def why(report, part):
    return " ".join(entry.note for entry in (*report.fell_back, *report.skipped) if entry.part == part)


def unpadded(report):
    return any(entry.part == "unpad" for entry in report.ran)


def _z_loss(model, inputs):
    output = model(**inputs, **{"skip_logits": False} if "forward" in vars(model) else {})
    return output.loss + output.logits.logsumexp(-1).square().mean()


def _kl(model, inputs):
    logprobs = model(**without_labels(inputs)).logits.log_softmax(-1)
    return F.kl_div(logprobs, torch.full_like(logprobs, 1 / CLASSES), reduction="batchmean")


def _mean_pooling(model, inputs):
    output = model(**inputs, output_hidden_states=True)
    return output.loss + output.hidden_states[-1].mean(1).square().sum()


def _last_column(model, inputs):
    return model.model(**without_labels(inputs)).last_hidden_state[:, -1].sin().sum()


def _masked_directions(model, inputs):
    hidden = model.model(**without_labels(inputs)).last_hidden_state
    return ((hidden / hidden.norm(dim=-1, keepdim=True))[..., 0] * inputs["attention_mask"]).sum()


def _router_statistics(model, inputs):
    output = model(**inputs)
    return output.loss + sum(x.logsumexp(-1).square().mean() for x in output.router_logits)


def _through_a_hook(path):
    def objective(model, inputs):
        seen = []
        with model.get_submodule(path).register_forward_hook(lambda _, x, y: seen.append(y)):
            loss = model(**inputs).loss
        shown = seen[0] if isinstance(seen[0], torch.Tensor) else seen[0].logits if not path else seen[0][0]
        return loss + shown.square().mean()

    return objective


READERS = {
    "z-loss": _z_loss,
    "kl_div": _kl,
    "mean pooling": _mean_pooling,
    "last column": _last_column,
    "masked directions": _masked_directions,
    "router statistics": _router_statistics,
    **{f"hook on {x!r}": _through_a_hook(x) for x in ("", "model", "model.norm", "model.layers.0", "lm_head")},
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_that_can_be_read_is_computed(reader, side, tmp_path):
    model = loaded(tmp_path, "Qwen3Moe" if "router" in reader else "Llama").train()
    report = compare(model, READERS[reader], batch(side))
    assert not unpadded(report) and 'unpad="always"' in why(report, "unpad") and ran(report)["norm"]


def test_padding_is_skipped_under_the_models_own_loss(tmp_path):
    model = loaded(tmp_path).train()
    model.enable_input_require_grads()
    report = compare(model)
    assert unpadded(report) and not report.fell_back


def test_always_gives_zeros_for_padding():
    model, inputs = tiny(), without_labels(batch())
    expected, report = model.model(**inputs)[0], rooftile.patch(model, unpad="always")
    found, real = model.model(**inputs)[0], inputs["attention_mask"].bool()
    torch.testing.assert_close(found[real], expected[real])
    assert unpadded(report) and not found[~real].any()


def test_always_computes_padding_that_has_a_label():
    inputs = batch()
    inputs["labels"][1, 9] = 5
    assert unpadded(compare(tiny(), inputs=inputs, unpad="always", head=False))


class Pooling(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, use_cache=None):
        hidden = self.model(input_ids, attention_mask, use_cache=use_cache).last_hidden_state
        logits = self.lm_head(hidden)
        loss = self.loss_function(logits, labels, CLASSES) + hidden.mean(1).square().sum()
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits)


class PenalisingLongRows(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, use_cache=None):
        logits = self.lm_head(self.model(input_ids, attention_mask, use_cache=use_cache).last_hidden_state)
        penalty = logits.square().mean() if input_ids.shape[1] > 10 else 0
        loss = self.loss_function(logits, labels, CLASSES) + penalty
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits)


@pytest.mark.parametrize("kind", [Pooling, PenalisingLongRows])
def test_a_model_whose_own_loss_reads_padding(kind):
    model = kind(tiny().config).to(DEVICE).train()
    assert ran(compare(model))["mlp"] == 2


@pytest.mark.parametrize("how", ["label_smoothing_factor", "compute_loss_func"])
@pytest.mark.usefixtures("fresh_accelerate")
def test_a_trainer_that_keeps_the_labels_to_itself(how, tmp_path):
    """The rows have labels on their padding, as when the pad token is the end token."""

    def loss(outputs, labels, **_):
        return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def evaluated(**options):
        smoothing = {how: 0.1} if how == "label_smoothing_factor" else {}
        run = trainer(tiny(use_cache=False), tmp_path, smoothing, **options, **{} if smoothing else {how: loss})
        for i, row in enumerate(run.train_dataset):
            row["attention_mask"] = (torch.arange(6) < 2 + i % 4).long()
        run.train()
        return run.model.state_dict() | {"loss": tensor(run.evaluate()["eval_loss"])}

    same(evaluated(callbacks=[callback := RooftileCallback()]), evaluated())
    assert ran(callback.report)["mlp"] == 2


def test_blip_2_keeps_the_labels_to_itself():
    import any_model

    model = any_model.tiny("blip-2")
    inputs = any_model.image_batch(model)
    inputs["labels"] = inputs["input_ids"]
    expected, report = any_model.results(model, inputs), rooftile.patch(model)
    torch.testing.assert_close(any_model.results(model, inputs), expected, rtol=1e-3, atol=1e-5)
    assert ran(report)["norm"]


class Around(torch.nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function, self.gate = inner, function, torch.nn.Parameter(torch.zeros((), device=DEVICE))

    def forward(self, hidden):
        return self.function(self, hidden)


MIXERS = {
    "first token": lambda m, h: m.inner(h) + h[:, :1],
    "token shift": lambda m, h: m.inner(F.pad(h, (0, 0, 1, -1))),
    "drop-path": lambda m, h: m.inner(h) * (torch.rand(len(h), 1, 1, device=h.device) > 0.3),
    "behind a gate of zero": lambda m, h: m.inner(h) + m.gate * h.mean(1, keepdim=True),
    "late positions": lambda m, h: m.inner(h) * (1 + torch.arange(h.shape[1], device=h.device) // 10)[:, None],
}


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("place", ["layers.1.mlp", "norm"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_module_that_mixes_tokens(mixer, place, when):
    def built(patch):
        model = tiny()
        report = rooftile.patch(model) if patch and when == "after" else None
        own_loss(model, batch())
        model.model.set_submodule(place, Around(model.model.get_submodule(place), MIXERS[mixer]))
        return model, rooftile.patch(model) if patch and when == "before" else report

    model, report = built(True)
    same(results(model, own_loss, batch()), results(built(False)[0], own_loss, batch()))
    # After the layers, a row's positions are its own again.
    assert "tokens" in why(report, "unpad") or (place == "norm" and mixer in ("drop-path", "late positions"))


def test_a_forward_on_the_instance_that_mixes_tokens():
    model = tiny()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda h: type(mlp).forward(mlp, h) + h[:, :1]
    assert "another forward" in why(compare(model), "unpad")


def test_a_module_that_treats_each_token_alone_is_unpadded():
    model = tiny()
    # This module sums along the channels, and so uses an operation that could also mix tokens.
    model.model.layers[0].mlp = Around(model.model.layers[0].mlp, lambda m, h: m.inner(h).cumsum(-1).roll(1, -1))
    assert unpadded(compare(model))


def test_dropout_does_not_count_as_mixing():
    model = tiny("OPT", dropout=0.1)
    report = rooftile.patch(model)
    own_loss(model, batch())
    assert unpadded(report)


@pytest.mark.parametrize("unpad", [True, False])
@pytest.mark.parametrize("objective", [_kl, _mean_pooling])
def test_eager_attention_on_left_padding(objective, unpad):
    inputs = batch("left")
    inputs["labels"] = inputs["labels"].where(inputs["attention_mask"].cumsum(1) > 1, -100)
    report = compare(tiny(attn_implementation="eager"), objective, inputs, unpad=unpad)
    assert "eager attention reads the future" in why(report, "attention")


@pytest.mark.parametrize("padded", [False, True])
def test_cu_seq_lens_are_ignored_as_sdpa_ignores_them(padded):
    inputs = batch() if padded else {name: x for name, x in batch(lengths=[12]).items() if name != "attention_mask"}
    cuts = tensor([0, 12, 19, 23] if padded else [0, 5, 12], torch.int32)
    inputs |= {"cu_seq_lens_q": cuts, "cu_seq_lens_k": cuts, "max_length_q": 12, "max_length_k": 12}
    assert ran(compare(tiny(), inputs=inputs), ["attention"])


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3Moe"])
def test_threads_share_a_model(family):
    """Each thread stops in the middle of the first layer's attention until the others are there too."""
    model, meeting = tiny(family, output_router_logits=False).eval(), threading.Barrier(3, timeout=60)

    class Meeting(torch.nn.Linear):
        def forward(self, x):
            if threading.current_thread() is not threading.main_thread() and x.shape[1] > 1 and self is watched:
                meeting.wait()
            return super().forward(x)

    @torch.no_grad()
    def call(number):
        inputs = batch(lengths=(12, 7 - number, 4), seed=number)
        if number % 3 == 0:
            return model.generate(inputs["input_ids"][:1], max_new_tokens=3, do_sample=False).float()
        return model(**inputs).loss if number % 3 == 1 else model(**without_labels(inputs)).logits

    watched = model.model.layers[0].self_attn.v_proj
    watched.__class__ = Meeting
    expected, config = [call(number) for number in range(6)], model.config.to_dict()
    report = rooftile.patch(model, skip_eval_logits=True)
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(call, range(6))), expected)
    assert unpadded(report) and ran(report)["head"] and model.config.to_dict() == config
    assert all(getattr(x, "config", model.config) is model.config for x in model.modules())


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("count", [None, 0, "tensor"])
def test_a_batch_with_no_label_has_a_loss_of_nan_and_no_gradient(skip_logits, count):
    inputs = batch() | {"num_items_in_batch": tensor(0) if count == "tensor" else count}
    inputs["labels"] = torch.full_like(inputs["labels"], -100)
    model = tiny()
    expected, report = results(model, own_loss, inputs), rooftile.patch(model)
    found = results(model, own_loss, inputs | {"skip_logits": skip_logits})
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)
    assert found["loss"].isnan() and ran(report)["head" if skip_logits else "loss"]


@pytest.mark.usefixtures("fresh_accelerate")
def test_evaluation_with_rows_that_have_no_label(tmp_path):
    def evaluated(**options):
        run = trainer(tiny(), tmp_path, **options)
        run.args.per_device_eval_batch_size = 1
        for row in run.eval_dataset[::2]:
            row["labels"] = torch.full_like(row["labels"], -100)
        return run.evaluate()["eval_loss"]

    assert evaluated(callbacks=[callback := RooftileCallback()]) == pytest.approx(evaluated(), nan_ok=True)
    assert ran(callback.report)["loss"]


def _replica_of(module):
    """Build what `DataParallel` does for a device, with weights of its own."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: _replica_of(child) for name, child in module._modules.items()})
    vars(replica).update({name: None if x is None else 2 * x for name, x in module._parameters.items()})
    return replica


def test_a_replica_runs_its_own_weights():
    def objective(model, inputs):
        return _replica_of(model)(**inputs).loss

    model = tiny()
    report = compare(model, objective)
    assert "torchrun" in why(report, "mlp") and not report.ran
    own_loss(model, batch())
    assert ran(report)["head"]


@pytest.mark.gpu
def test_data_parallel():
    def objective(model, inputs):
        return torch.nn.DataParallel(model, [0, 0])(**inputs).loss.mean()

    assert "torchrun" in why(compare(tiny(), objective, batch(lengths=(12, 7, 4, 9))), "mlp")


REPLACED = {
    "cross_entropy": ("Llama", "head", lambda own: lambda *args, **kwargs: own(*args, **kwargs, label_smoothing=0.2)),
    "silu": ("Llama", "mlp", lambda own: lambda x, inplace=False: 1.5 * own(x)),
    "gelu": ("GPTNeoX", "mlp", lambda own: lambda x, **kwargs: 1.5 * own(x, **kwargs)),
    "layer_norm": ("GPTNeoX", "norm", lambda own: lambda *args, **kwargs: 1.5 * own(*args, **kwargs)),
    "linear": ("Llama", "head", lambda own: lambda x, *rest: own(1.5 * x, *rest)),
}


@pytest.mark.parametrize("name", REPLACED)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_replaced_function_of_pytorchs_is_honoured(name, when, monkeypatch):
    (family, part, make), own = REPLACED[name], getattr(F, name)
    if when == "before":
        monkeypatch.setattr(F, name, make(own))
    plain, model = tiny(family), tiny(family)
    report = rooftile.patch(model)
    if when == "after":
        monkeypatch.setattr(F, name, make(own))
    same(results(model, own_loss, batch()), results(plain, own_loss, batch()))
    # This activation took PyTorch's function when it was built.
    assert why(report, part) or (name, when) == ("gelu", "after")


@pytest.mark.parametrize(
    "use", [len, list, bool, lambda x: zip(x, [1], strict=False), lambda x: [*x], lambda x: 1 in x]
)
def test_skipped_logits_are_not_an_empty_sequence(use):
    model = tiny()
    rooftile.patch(model)
    output = model(**batch())
    with pytest.raises(TypeError, match="skip_logits"):
        use(output[1])
    assert copy.copy(output).logits is None


@pytest.mark.parametrize("extra", [{}, {"logits_to_keep": 3}], ids=["every position", "logits_to_keep"])
@pytest.mark.parametrize("kind", ["padded", "plain"])
def test_gemma_4_with_shared_keys_and_values(kind, extra):
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {
        "vocab_size_per_layer_input": CLASSES,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 8,
        "head_dim": 8,
    }
    model = tiny(
        "Gemma4Text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, sliding_window=4, **sizes
    )
    inputs = batch() if kind == "padded" else batch(lengths=(12, 12))

    def objective(model, inputs):
        return model(**without_labels(inputs), **extra).logits.sin().mean() if extra else own_loss(model, inputs)

    # This model's attention is not scaled, so even the plain model's fp32 gradients can be 1e-5 off.
    exact = results(copy.deepcopy(model).double(), objective, inputs)
    theirs = max(errors(results(model, objective, inputs), exact).values())
    report = rooftile.patch(model)
    same(results(model, objective, inputs), exact, max(1e-5, 2 * theirs))
    assert ran(report, ["attention"]) or "logits_to_keep" in why(report, "attention")


@pytest.mark.gpu
def test_a_trainable_copy_of_the_head_on_another_device():
    import accelerate
    import peft

    def built():
        model = tiny().cpu()
        model.model.to(DEVICE)
        for module, device in (model.model, DEVICE), (model.lm_head, torch.device("cpu")):
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook(device))
        torch.manual_seed(0)
        config = peft.LoraConfig("CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config).train()

    model, expected = built(), results(built(), own_loss, batch())
    report = rooftile.patch(model)
    same(*({name: x.to(DEVICE) for name, x in y.items()} for y in (results(model, own_loss, batch()), expected)))
    assert ran(report)["head"]


@pytest.mark.parametrize("keyword", ["unpad", "head", "skip_eval_logits"])
@pytest.mark.parametrize("value", ["false", "no", None, 2])
def test_a_switch_must_be_a_bool(keyword, value):
    model = tiny()
    report = rooftile.patch(model)
    for call in lambda **x: rooftile.patch(model, **x), RooftileCallback:
        with pytest.raises((TypeError, ValueError), match=f"{keyword} must be True"):
            call(**{keyword: value})
    equal(own_loss(model, batch()).isfinite(), tensor(True))
    assert ran(report)["head"]
