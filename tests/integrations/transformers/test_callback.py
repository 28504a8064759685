"""A Trainer with our callback, against one without."""

import pytest
import torch
from harness import DEVICE
from models import EVERYTHING, loaded, same, tiny, trainer

import rooftile
from rooftile.integrations.trainer import RooftileCallback

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_accelerate")

# Two steps of two batches.
TRAINED = {part: 4 * count for part, count in EVERYTHING.items()}


def trained(run):
    loss = run.train().training_loss
    return run.model.state_dict() | {"loss": torch.tensor(loss, device=DEVICE)}


@pytest.mark.parametrize("how", ["an instance", "the class", "added", "attached", "model_init"])
def test_it_patches_and_reports_once(how, tmp_path, calls, capsys):
    def built(**options):
        if how == "model_init":
            return trainer(None, tmp_path, model_init=lambda: loaded(tmp_path), **options)
        return trainer(loaded(tmp_path), tmp_path, **options)

    expected = trained(built())
    run = built(callbacks={"the class": [RooftileCallback], "added": [], "attached": []}.get(how, [RooftileCallback()]))
    if how == "added":
        run.add_callback(RooftileCallback())
    if how == "attached":
        RooftileCallback().attach(run)
    same(trained(run), expected)
    assert calls == TRAINED
    run.evaluate()
    printed = capsys.readouterr().err
    assert printed.count("this Trainer is patched") == printed.count("ran     mlp") == 1


def test_evaluation_alone(tmp_path, calls, capsys):
    expected = trainer(tiny(), tmp_path).evaluate()["eval_loss"]
    assert trainer(tiny(), tmp_path, callbacks=[RooftileCallback()]).evaluate()["eval_loss"] == pytest.approx(expected)
    assert calls["mlp"] == 4 and "ran     mlp" in capsys.readouterr().err


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_patch_stays(when, tmp_path, calls, capsys):
    model = tiny()
    if when == "before":
        rooftile.patch(model, mlp=False)
    run = trainer(model, tmp_path, callbacks=[RooftileCallback()])
    if when == "after":
        rooftile.patch(model, mlp=False)
    run.train()
    assert (calls["mlp"], calls["head"]) == (0, 4) and "left alone" in capsys.readouterr().err


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_callback_decides(when, tmp_path, calls, capsys):
    run = trainer(tiny(), tmp_path, callbacks=[RooftileCallback(mlp=False)] * (when == "before"))
    RooftileCallback().attach(run)
    if when == "after":
        run.add_callback(RooftileCallback(mlp=False))
    run.train()
    assert (calls["mlp"], calls["head"]) == (0, 4)
    assert "ran     head" in capsys.readouterr().err


def test_a_second_trainer_patches_anew(tmp_path, calls):
    model = tiny()
    trainer(model, tmp_path, callbacks=[RooftileCallback(mlp=False)])
    trainer(model, tmp_path, callbacks=[RooftileCallback()]).train()
    assert calls == TRAINED


def test_a_model_that_is_its_own_teacher_keeps_its_options(tmp_path):
    run = trainer(tiny(), tmp_path, callbacks=[callback := RooftileCallback(checkpoint="layers")])
    run.teacher_model = run.model
    run.train()
    assert "checkpoint" in {entry.part for entry in callback.report.ran}


def test_a_trainer_that_reads_the_logits_gets_them(tmp_path, calls, capsys):
    def built(**options):
        run = trainer(tiny(), tmp_path, **options)

        class Penalising(type(run)):
            def compute_loss(self, model, inputs, **_):
                output = model(**inputs)
                return output.loss + output.logits.square().mean()

        run.__class__ = Penalising
        return run

    same(trained(built(callbacks=[RooftileCallback()])), trained(built()))
    assert (calls["mlp"], calls["head"]) == (8, 0)
    assert "Penalising.compute_loss reads the logits" in capsys.readouterr().err


def test_label_smoothing_says_once_that_it_costs_the_fused_head(tmp_path, calls):
    smoothing = {"label_smoothing_factor": 0.1}
    with pytest.warns(UserWarning, match="label_smoothing_factor") as warned:
        found = trained(trainer(tiny(), tmp_path, smoothing, callbacks=[RooftileCallback()]))
    same(found, trained(trainer(tiny(), tmp_path, smoothing)))
    assert sum("rooftile" in str(x.message) for x in warned) == 1 and (calls["mlp"], calls["head"]) == (8, 0)


def test_an_unknown_keyword_is_refused_at_once():
    with pytest.raises(TypeError, match="'mpl'"):
        RooftileCallback(mpl=False)
