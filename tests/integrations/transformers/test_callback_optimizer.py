"""Our AdamW in a trainer, against PyTorch's."""

import peft
import pytest
import torch
import transformers
from harness import equal, error
from models import same, tiny
from trainers import plain_trainer, plans_of, trained, trl_trainer

import rooftile
from rooftile.integrations.trainer import RooftileCallback

pytest_plugins = ["patch_fixtures"]
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "trl_restored"),
    pytest.mark.filterwarnings("ignore:rooftile"),
]

# With a larger eps, a gradient that is only rounding does not become a whole step.
ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1}
ADAMW |= {"max_grad_norm": 0.5, "gradient_accumulation_steps": 2}


def inner(trainer):
    return trainer.optimizer.optimizer


def with_callback(trainer, **options):
    RooftileCallback(**options).attach(trainer)
    return trainer


@pytest.mark.parametrize("changes", [{}, {"optim": "adamw_torch"}, {"max_grad_norm": 0.0}, {"max_grad_norm": 99.0}])
def test_the_updates_and_the_logs_are_pytorchs(changes, tmp_path, capsys):
    trainers = []
    plans_of(lambda: plain_trainer(tmp_path, **ADAMW | changes), trainers.append)
    assert type(inner(trainers[0])) is rooftile.optim.AdamW and inner(trainers[0]).max_grad_norm is None
    assert (inner(trainers[0]).grad_norm is None) == (changes.get("max_grad_norm") == 0)
    assert "the optimiser is ours" in (printed := capsys.readouterr().err) and "rounded away" not in printed


def test_in_trl_with_adapters_and_through_the_kernels(tmp_path, launches, monkeypatch):
    step = rooftile.optim.AdamW._gather
    monkeypatch.setattr(rooftile.optim.AdamW, "_gather", rooftile.use_backend("triton")(step))
    plans_of(lambda: trl_trainer("SFT", tmp_path, lora=True, max_steps=2, **ADAMW))
    assert [name for name, _, _ in launches if name == "_adamw_squares"] == ["_adamw_squares"] * 2


def test_as_a_callback_in_the_constructor(tmp_path):
    trainer = plain_trainer(tmp_path, **ADAMW)
    trainer = transformers.Trainer(
        tiny(), trainer.args, trainer.data_collator, trainer.train_dataset, callbacks=[RooftileCallback()]
    )
    trainer.args.learning_rate = 0.02
    same(
        {"moves": trained(trainer)[0]},
        {"moves": trained(plain_trainer(tmp_path, **ADAMW | {"learning_rate": 0.02}))[0]},
        1e-3,
    )
    assert type(inner(trainer)) is rooftile.optim.AdamW


def test_a_callback_that_reads_the_gradients_sees_them_clipped(tmp_path):
    norms = []

    def read(*args, model, **kwargs):
        norms.append(float(torch.nn.utils.get_total_norm([x.grad for x in model.parameters()])))

    (reading := transformers.TrainerCallback()).on_pre_optimizer_step = read
    plans_of(lambda: plain_trainer(tmp_path, **ADAMW), lambda trainer: trainer.add_callback(reading))
    assert norms == pytest.approx([0.5] * 4, rel=1e-4)


def test_a_gradient_that_the_optimiser_does_not_hold_counts_in_the_norm(tmp_path):
    class Thawing(transformers.TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            model.lm_head.requires_grad_()

    def build():
        (model := tiny()).lm_head.requires_grad_(False)
        (trainer := plain_trainer(tmp_path, model, **ADAMW)).add_callback(Thawing())
        return trainer

    plans_of(build)


class Choosing(transformers.Trainer):
    def create_optimizer(self, *args):
        return super().create_optimizer(*args)


def _own(folder):
    trainer = plain_trainer(folder, **ADAMW)
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    return trainer


LEFT_ALONE = {
    "has an optimiser already": _own,
    "optim is adafactor": lambda folder: plain_trainer(folder, **ADAMW | {"optim": "adafactor"}),
    "its own create_optimizer": lambda folder: plain_trainer(folder, kind=Choosing, **ADAMW),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_the_programs_own_optimiser_is_left_alone(reason, tmp_path):
    trained(trainer := with_callback(LEFT_ALONE[reason](tmp_path)))
    assert not isinstance(inner(trainer), rooftile.optim.AdamW)
    with pytest.raises(ValueError, match=reason):
        with_callback(LEFT_ALONE[reason](tmp_path), optimizer="compensated")


def test_an_optimiser_of_ours_that_the_program_brings_keeps_its_clipping(tmp_path):
    trainer = with_callback(plain_trainer(tmp_path, **ADAMW))
    trainer.optimizer = rooftile.optim.AdamW(trainer.model.parameters(), max_grad_norm=0.01)
    trained(trainer)
    assert inner(trainer).max_grad_norm == 0.01


def test_4_bit_weights_are_not_narrowed(tmp_path):
    tiny().save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits)
    weight, model = model.model.layers[0].mlp.up_proj.weight, peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM"))
    before = weight.detach().view(torch.int32).clone()
    with_callback(plain_trainer(tmp_path, model, bf16=True, max_steps=1, **ADAMW), optimizer="compact").train()
    equal(weight.detach().view(torch.int32), before)


def test_it_can_be_turned_off(tmp_path):
    trained(trainer := with_callback(plain_trainer(tmp_path, **ADAMW), optimizer=False))
    assert type(inner(trainer)) is torch.optim.AdamW


def test_a_form_that_cannot_be_had_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="optimizer must be True, False"):
        RooftileCallback(optimizer="8bit")
    with pytest.raises(ValueError, match="does not compute in bf16"):
        with_callback(trainer := plain_trainer(tmp_path, **ADAMW), optimizer="compact")
    assert trainer.model.dtype == torch.float32
    with pytest.raises(ValueError, match="that the trainer already has"):
        with_callback(with_callback(trainer), optimizer="compensated")
    (late := plain_trainer(tmp_path, **ADAMW)).add_callback(RooftileCallback(optimizer="compensated"))
    with pytest.raises(ValueError, match="in the trainer's constructor"):
        late.train()


def test_lost_updates_are_named_once_and_the_switch_keeps_them(tmp_path, capsys):
    def run(dtype, **options):
        settings = ADAMW | {"learning_rate": 1e-4, "num_train_epochs": 6, "bf16": True}
        return trained(with_callback(plain_trainer(tmp_path, tiny().bfloat16().to(dtype), **settings), **options))[0]

    exact, lossy = run(torch.float32), run(torch.bfloat16)
    assert capsys.readouterr().err.count('optimizer="compensated"') == 1
    for found in run(torch.bfloat16, optimizer="compensated"), run(torch.float32, optimizer="compact"):
        assert found.dtype == torch.bfloat16 and error(found, exact) < 0.6 * error(lossy, exact)
    assert "rounded away" not in capsys.readouterr().err


def test_a_reference_is_narrowed_with_the_model(tmp_path):
    keywords = {"callbacks": [RooftileCallback(optimizer="compact")]}
    trainer = trl_trainer("DPO", tmp_path, keywords=keywords, max_steps=1, bf16=True, **ADAMW)
    assert trained(trainer)[1][0]["loss"] == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize(("optimizer", "lora"), [(True, False), ("compact", False), ("compact", True)])
def test_resuming_repeats_the_run_to_the_bit(optimizer, lora, tmp_path):
    def build():
        settings = {"save_strategy": "steps", "save_steps": 2, "bf16": optimizer == "compact"}
        model = peft.get_peft_model(tiny(), peft.LoraConfig("CAUSAL_LM")) if lora else tiny()
        return with_callback(plain_trainer(tmp_path, model, **ADAMW | settings), optimizer=optimizer)

    (whole := build()).train()
    (resumed := build()).train(str(tmp_path / "checkpoint-2"))
    equal(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("ours_first", [True, False])
def test_checkpoints_are_those_of_the_plain_trainer(ours_first, tmp_path):
    first, second = (plain_trainer(tmp_path, save_strategy="steps", save_steps=2, **ADAMW) for _ in range(2))
    with_callback(first if ours_first else second)
    expected, (found, _) = trained(first)[0], trained(second, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    same({"moves": found}, {"moves": expected}, 1e-3)
