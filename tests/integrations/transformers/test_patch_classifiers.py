"""Sequence classifiers and reward models, against the unpatched model."""

from functools import partial

import peft
import pytest
import torch
import transformers
from harness import DEVICE, tensor
from models import patch_and_compare, same, tiny
from trainers import MERGED, merges, plans_of, trl_trainer

import rooftile
from rooftile.integrations.trainer import RooftileCallback

pytest_plugins = ["patch_fixtures"]
pytestmark = [pytest.mark.filterwarnings("ignore:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]

ROWS = {
    "right": [[3, 4, 5, 6, 7, 8, 9], [3, 4, 0, 0, 0, 0, 0], [5, 6, 7, 0, 0, 0, 0]],
    "left": [[3, 4, 5, 6, 7, 8, 9], [0, 0, 0, 0, 0, 3, 4], [0, 0, 0, 0, 5, 6, 7]],
}


def classifier(family="Llama", **options):
    config = tiny(family, **{"num_labels": 2} | options).config
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config).to(DEVICE).train()


def batch(side="right"):
    ids = tensor(ROWS[side])
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": tensor([0, 1, 1])}


def results(model, inputs):
    model.zero_grad()
    output = model(**inputs)
    (output.loss + output.logits.square().sum()).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss.detach(), "scores": output.logits.detach()} | gradients


compare = partial(patch_and_compare, results)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma2", "OPT"])
@pytest.mark.parametrize("side", ROWS)
def test_the_padding_is_skipped(family, side):
    work = compare(classifier(family), batch(side)).work
    assert (work.tokens_given, work.tokens_computed) == (21, 12)


def test_with_adapters_and_a_trained_copy_of_the_score():
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    assert compare(peft.get_peft_model(classifier(), config).train(), batch()).work.tokens_computed == 12


@pytest.mark.parametrize("unpad", [True, "always"])
@pytest.mark.parametrize("fault", ["another padding token", "embeddings"])
def test_a_padded_position_that_the_model_reads_is_computed(fault, unpad):
    model, inputs = classifier(), batch()
    if fault == "embeddings":
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    else:
        model.config.pad_token_id = 9
    assert compare(model, inputs, unpad=unpad).work.tokens_computed == 21


def test_a_hook_on_the_score_sees_the_padding():
    model, seen = classifier(), []
    model.score.register_forward_hook(lambda _, x, scores: seen.append(scores.detach()))
    assert "its score has a hook" in str(compare(model, batch()))
    same({"scores": seen[1]}, {"scores": seen[0]})


def test_a_loss_of_the_programs_sees_the_padding():
    model = classifier()
    model.loss_function = lambda logits, **_: logits.square().mean()
    assert compare(model, batch()).work.tokens_computed == 21


def test_a_subclass_that_pools_in_its_own_way_keeps_the_padding():
    class MeanPooled(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            scores = self.score(self.model(input_ids, attention_mask, use_cache=False)[0].mean(1))
            return transformers.modeling_outputs.SequenceClassifierOutput(scores.sum(), scores)

    assert compare(MeanPooled(classifier().config).to(DEVICE), batch(), unpad="always").work.tokens_computed == 21


def test_scoring_returns_the_cache_that_the_config_asks_for():
    model, inputs = classifier().eval(), batch()
    report = rooftile.patch(model)
    with torch.no_grad():
        assert len(model(inputs["input_ids"], inputs["attention_mask"])) == 2
    assert "pass use_cache=False" in str(report)


@pytest.mark.usefixtures("fresh_accelerate", "trl_restored")
class TestTrainers:
    def test_the_reward_trainer_merges_and_skips_padding(self, tmp_path):
        trainers = []
        assert merges(plans_of(lambda: trl_trainer("Reward", tmp_path), trainers.append)) == MERGED
        work = trainers[0].pop_callback(RooftileCallback).report.work
        assert work.tokens_computed < 0.7 * work.tokens_given

    @pytest.mark.parametrize("by_the_callback", [True, False])
    def test_a_reward_model_of_grpo(self, by_the_callback, tmp_path, capsys):
        reports = []

        def build():
            model = classifier(vocab_size=384, num_labels=1).eval()
            rewards = {"reward_funcs": model, "reward_processing_classes": transformers.ByT5Tokenizer()}
            return trl_trainer("GRPO", tmp_path, keywords=rewards)

        plans_of(build, lambda trainer: by_the_callback or reports.append(rooftile.patch(trainer.reward_funcs[0])))
        assert ("its reward_funcs[0] is patched" in capsys.readouterr().err) == by_the_callback
        assert all(x.work.tokens_computed < 0.8 * x.work.tokens_given for x in reports)
