"""`preference_loss`, against known values and against TRL's trainers' own code."""

import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from harness import DEVICE, check, close, equal, randn, tensor

import rooftile
from rooftile.ops.preference import objectives

DPO_TYPES = [name for name in objectives.OBJECTIVES if name not in objectives.WITHOUT_REFERENCE]


def pairs(count=5, length=6):
    """A completion has 1 to `length` tokens."""
    inputs = {name: -randn(count, length).abs() - 0.1 for name in ("chosen_logprobs", "rejected_logprobs")}
    lengths = torch.randint(1, length + 1, (2, count, 1), device=DEVICE)
    inputs["chosen_mask"], inputs["rejected_mask"] = torch.arange(length, device=DEVICE) < lengths
    return inputs


def references(inputs):
    return {f"ref_{side}": inputs[f"{side}_logprobs"] + randn(5, 6) for side in ("chosen", "rejected")}


def smoothing(loss_type):
    return 0.2 * (loss_type in objectives.SMOOTHED)


def test_a_completions_tokens_are_summed():
    chosen, rejected = tensor([[50.0, 1, 1, 1]]), tensor([[math.nan, 1]])
    result = rooftile.preference_loss(chosen, rejected, tensor([[0, 1, 1, 1]]), tensor([[0, 1]]), beta=0.5)
    close(result.loss, 0.3133, abs=5e-5)
    assert (result.chosen_rewards.item(), result.rejected_rewards.item()) == (1.5, 0.5)


@pytest.mark.parametrize("loss_type", DPO_TYPES)
def test_equals_trls_dpo(loss_type):
    pytest.importorskip("datasets", reason="TRL's trainers need it")
    from trl import DPOTrainer

    inputs = pairs()
    refs, logprobs = (
        references(inputs),
        [inputs[f"{side}_logprobs"].requires_grad_() for side in ("chosen", "rejected")],
    )
    mask = torch.cat([inputs["chosen_mask"], inputs["rejected_mask"]]).long()
    sums = {f"{name}_logps": (x * inputs[f"{name[4:]}_mask"]).sum(1).detach() for name, x in refs.items()}
    options = {"beta": 0.3, "label_smoothing": smoothing(loss_type)}
    trainer = MagicMock(
        **options,
        loss_types=[loss_type],
        loss_weights=[1],
        f_divergence_type="reverse_kl",
        ld_alpha=None,
        aux_loss_enabled=False,
        use_weighting=False,
        _total_train_tokens=0,
        _metrics=defaultdict(lambda: defaultdict(list)),
    )
    trainer.args.discopop_tau, trainer.accelerator = 0.05, SimpleNamespace(device=DEVICE)
    trainer.accelerator.gather = trainer.accelerator.gather_for_metrics = lambda x: x
    output = SimpleNamespace(log_probs=torch.cat(logprobs) * mask, entropy=mask, mean_logits=mask, is_top1=mask.bool())
    shifted = torch.nn.functional.pad(mask, (1, 0))
    batch = dict.fromkeys(["input_ids", "attention_mask", "completion_mask"], shifted) | sums
    expected = DPOTrainer._compute_loss(trainer, lambda **_: output, batch, False)

    found = rooftile.preference_loss(**inputs, **refs, loss_type=loss_type, **options)
    torch.testing.assert_close(found.loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs) for loss in (found.loss, expected)))
    close(found.chosen_rewards.mean(), trainer._metrics["train"]["rewards/chosen"][0])


@pytest.mark.parametrize("loss_type", objectives.WITHOUT_REFERENCE)
def test_equals_trls_other_trainers(loss_type):
    pytest.importorskip("datasets", reason="TRL's trainers need it")
    from trl.experimental import cpo, orpo

    inputs, options = pairs(), {"beta": 0.3, "label_smoothing": smoothing(loss_type)}
    masks = inputs["chosen_mask"], inputs["rejected_mask"]
    sums = [(x * mask).sum(1) for x, mask in zip(inputs.values(), masks, strict=False)]
    scores = sums if loss_type == "cpo" else [x / mask.sum(1) for x, mask in zip(sums, masks, strict=True)]
    trainer = SimpleNamespace(**options, alpha=0, simpo_gamma=0.5, accelerator=SimpleNamespace(device=DEVICE))
    trainer.loss_type = "simpo" if loss_type == "simpo" else "sigmoid"
    method = orpo.ORPOTrainer.odds_ratio_loss if loss_type == "orpo" else cpo.CPOTrainer.cpo_loss
    losses, *rewards = method(trainer, *scores)[:3]
    surprise = -sums[0].sum() / masks[0].sum()
    expected = {"simpo": losses.mean(), "cpo": surprise + losses.mean(), "orpo": surprise - losses.mean()}[loss_type]
    found = rooftile.preference_loss(**inputs, loss_type=loss_type, **options)
    torch.testing.assert_close([found.loss, found.chosen_rewards, found.rejected_rewards], [expected, *rewards])


@pytest.mark.parametrize("loss_type", objectives.OBJECTIVES)
def test_empty_completions_and_huge_margins_stay_finite(loss_type):
    inputs = pairs()
    inputs["chosen_mask"][0], inputs["chosen_logprobs"][0] = False, math.nan
    inputs["chosen_logprobs"][1], inputs["rejected_logprobs"][2], inputs["chosen_logprobs"][3] = -1e4, -1e4, 0
    sources = [inputs[f"{side}_logprobs"].requires_grad_() for side in ("chosen", "rejected")]
    loss = rooftile.preference_loss(**inputs, loss_type=loss_type, label_smoothing=smoothing(loss_type)).loss
    assert all(x.isfinite().all() for x in (loss, *torch.autograd.grad(loss, sources)))


def test_summed_references_16_bits_and_compiling():
    inputs = pairs()
    refs = references(inputs)
    sums = {name: (x * inputs[f"{name[4:]}_mask"]).sum(1) for name, x in refs.items()}
    compiled = torch.compile(rooftile.preference_loss, fullgraph=True, backend="aot_eager")
    equal(compiled(**inputs, **sums).loss, rooftile.preference_loss(**inputs, **refs).loss)
    narrow = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    assert check(rooftile.preference_loss, rooftile.preference_loss, narrow)["output 0"].dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_type": "kto"}, "loss_type must be one of"),
        ({"ref_chosen": randn(5)}, "must be given together"),
        ({"ref_chosen": randn(5), "ref_rejected": randn(5), "loss_type": "orpo"}, "has no reference model"),
        ({"ref_chosen": randn(5), "ref_rejected": randn(5, 7)}, r"ref_rejected must have shape \(5, 6\)"),
        ({"rejected_logprobs": randn(4, 6)}, r"rejected_logprobs must have shape \(5, length\)"),
        ({"chosen_mask": randn(5, 7)}, r"chosen_mask must have shape \(5, 6\)"),
        ({"beta": 0}, "beta must be"),
        ({"label_smoothing": 0.1}, "label_smoothing needs a loss_type among"),
        ({"label_smoothing": 0.5, "loss_type": "robust"}, "must be below 0.5"),
        ({"loss_type": "exo_pair"}, "label_smoothing must be"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        rooftile.preference_loss(**pairs() | change)
