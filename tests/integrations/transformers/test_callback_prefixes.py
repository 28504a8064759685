"""TRL's trainers on prompts that are long enough to be shared."""

import pytest
import torch
from trainers import MERGED, TEXTS, merges, plans_of, trained, trl_trainer

from rooftile.integrations.compat import _trl
from rooftile.integrations.trainer import RooftileCallback
from rooftile.integrations.transformers.planning import Planner

pytest_plugins = ["patch_fixtures"]
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "trl_restored"),
    pytest.mark.filterwarnings("ignore:rooftile"),
]
PROMPTS = [f"{text:.<70}" for text in TEXTS]


def plans_and_report(build, **options):
    trainers = []
    plans = plans_of(build, trainers.append, **options)
    return plans, trainers[0].pop_callback(RooftileCallback).report


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", {}),
        ("GRPO", {"lora": True, "beta": 0.1}),
        *(pytest.param(kind, {}, marks=pytest.mark.slow) for kind in ("Reward", "RLOO")),
        pytest.param("DPO", {"lora": True, "gradient_accumulation_steps": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_prompt_is_computed_once(kind, settings, tmp_path):
    work = plans_and_report(lambda: trl_trainer(kind, tmp_path, prompts=PROMPTS, **settings))[1].work
    assert work.tokens_computed < 0.7 * work.tokens_given


@pytest.mark.slow
def test_kto_shares_a_prompt_that_recurs(tmp_path):
    work = plans_and_report(lambda: trl_trainer("KTO", tmp_path, True, PROMPTS[:1] * 12))[1].work
    assert work.tokens_computed < 0.7 * work.tokens_given


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_reference_still_rounds_as_the_policy_does(kind, tmp_path, kernels):
    settings = {"beta": 0.1, "max_steps": 1, "bf16": True, "gradient_accumulation_steps": 1}
    (ours := RooftileCallback()).attach(trainer := trl_trainer(kind, tmp_path, prompts=PROMPTS, **settings))
    first = trained(trainer)[1][0]
    assert first["kl" if kind == "GRPO" else "rewards/chosen"] == 0
    assert "share_prefixes" in {entry.part for entry in ours.report.ran}


def test_a_prompts_samples_stay_together_even_if_layers_must_recompute(tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "fits", lambda planner, load, level: level == "inputs")
    plans, report = plans_and_report(lambda: trl_trainer("GRPO", tmp_path, prompts=PROMPTS, num_generations=4))
    assert merges(plans) == MERGED[:1] * 2 and report.work.tokens_computed <= 2 * (2 * 71 + 8 * 5)


def _with_equal_rewards(trainer, groups):
    """Give equal rewards, and so no advantage, to each step's first groups of two samples."""
    trainer.reward_funcs[0] = lambda completion_ids, **_: [
        sum(ids) / 1000 * (i >= 2 * groups) for i, ids in enumerate(completion_ids)
    ]
    return trainer


@pytest.mark.parametrize(
    ("kind", "groups", "settings", "idle"),
    [
        ("GRPO", 2, {}, 4),
        ("GRPO", 2, {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8, "lora": True}, 4),
        ("GRPO", 2, {"beta": 0.1}, 0),
        pytest.param("GRPO", 2, {"entropy_coef": 0.1}, 0, marks=pytest.mark.slow),
        pytest.param("GRPO", 4, {"weight_decay": 0.1, "optim": "adamw_torch"}, 7, marks=pytest.mark.slow),
        pytest.param("RLOO", 3, {"beta": 0.0}, 6, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rows_with_no_advantage_skip_backward(kind, groups, settings, idle, tmp_path):
    for plan in plans_of(lambda: _with_equal_rewards(trl_trainer(kind, tmp_path, prompts=PROMPTS, **settings), groups)):
        assert f"skip backward ({idle})" in plan if idle else "skip backward" not in plan


def test_a_gradient_that_was_not_foreseen_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(_trl, "learns_only_from_advantages", lambda trainer: True)
    trainer = _with_equal_rewards(trl_trainer("GRPO", tmp_path, prompts=PROMPTS, beta=0.1), 2)
    with torch.no_grad():
        trainer.ref_model.lm_head.weight.mul_(2)
    RooftileCallback().attach(trainer)
    with pytest.raises(RuntimeError, match="pass merge_batches=False"):
        trainer.train()
