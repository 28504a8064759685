"""`rooftile compare` on a user's data set."""

import json
import re

import pytest
import torch
import transformers
from models import printed_as_ran, tiny

from rooftile.bench import training
from rooftile.cli import main
from rooftile.cli.compare import batches
from rooftile.integrations.transformers import head

pytest.importorskip("datasets")

SMALL = ["compare", "--steps", "2", "--batch-size", "2", "--seq-len", "12"]
TEXTS = [{"text": "un café noir"}, {"text": ""}, {"text": None}, {"text": "x"}, {"text": "a b c d e f g"}]
CHAT = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "né"}]}


def jsonl(path, rows, encoding="utf-8", newline="\n"):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding, newline=newline)
    return str(path)


@pytest.fixture
def trained(monkeypatch):
    """Collect the model and the batches of each run."""
    seen, train = [], training.train
    monkeypatch.setattr(training, "train", lambda *args: seen.append(args[:2]) or train(*args))
    return seen


def saved_model(folder, template):
    tiny(vocab_size=384).save_pretrained(folder)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return ["--model", str(folder)]


def test_padding():
    (batch,) = batches.padded(iter([[5, 6], [1, 2, 3, 4]]), batches.RunShape(1, 2, 3))
    assert {name: x.tolist() for name, x in batch.items()} == {
        "input_ids": [[5, 6, 0], [1, 2, 3]],
        "labels": [[5, 6, -100], [1, 2, 3]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
    }


def test_packing():
    (batch,) = batches.packed(iter([[5, 6], [1, 2, 3], [7, 8, 9, 10, 11]]), batches.RunShape(1, 2, 4))
    assert {name: x.tolist() for name, x in batch.items()} == {
        "input_ids": [[5, 6, 1, 2], [7, 8, 9, 10]],
        "labels": [[-100, 6, -100, 2], [-100, 8, 9, 10]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 2, 3]],
    }


@pytest.mark.parametrize(("flags", "part"), [([], "unpad"), (["--packed"], "attention")], ids=["padded", "packed"])
def test_it_trains(tmp_path, capsys, flags, part):
    assert main([*SMALL, "--data", jsonl(tmp_path / "a.jsonl", TEXTS), *flags]) == 0
    output = capsys.readouterr().out
    assert part in printed_as_ran(output) and "fell back" not in output
    assert ("packed;" if flags else "29% padding;") in output


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("a[1].jsonl", "utf-8", "\n"), ("a.json", "utf-8-sig", "\r\n"), ("a.txt", "utf-16", "\r\n")],
)
def test_messages_go_through_the_chat_template(tmp_path, trained, name, encoding, newline):
    model = saved_model(tmp_path / "model", "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}{% endfor %}")
    named = ["--encoding", encoding] * (encoding == "utf-16")
    assert main([*SMALL, *model, "--data", jsonl(tmp_path / name, [CHAT] * 2, encoding, newline), *named]) == 0
    # This tokenizer's tokens are bytes, after three special ones.
    assert trained[0][1][0]["input_ids"].tolist() == [[byte + 3 for byte in "u>hia>né".encode()]] * 2


def test_a_split_of_a_folder(tmp_path, trained):
    jsonl(tmp_path / "train.jsonl", [{"text": "a b c"}])
    jsonl(tmp_path / "test.jsonl", [{"text": "a b"}])
    # At the default rate, a GPU's larger model learns the one pair in a step, and rounding then decides its loss.
    assert main([*SMALL, "--data", str(tmp_path), "--split", "test", "--learning-rate", "1e-6"]) == 0
    assert trained[0][1][0]["input_ids"].shape == (2, 2)


def test_bf16_weights(trained):
    assert main([*SMALL, "--weights", "bfloat16"]) == 0
    for model, _ in trained:
        assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
        assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("factor", [1.0, float("nan")])
def test_the_result_is_written(tmp_path, monkeypatch, capsys, factor):
    loss, well = head.linear_cross_entropy, factor == 1
    monkeypatch.setattr(head, "linear_cross_entropy", lambda *args, **options: loss(*args, **options) * factor)
    assert main([*SMALL, "--output", str(tmp_path / "new/result.json")]) == (not well)
    result = json.loads((tmp_path / "new/result.json").read_text(), parse_constant=pytest.fail)
    plain, ours = (result["runs"][name]["losses"] for name in ("plain", "rooftile"))
    assert result["match"] is well and ours == (pytest.approx(plain, rel=1e-2) if well else [None] * 2)
    assert f"{plain[1]:.5f}" in capsys.readouterr().out
    assert (tmp_path / "new/result-compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        (b"", "is empty"),
        (b'{"text": "word"}\n', "no row with at least 2 tokens"),
        (b'{"prompt": "a b"}\n', "line 1 .* has prompt. A row needs `text`"),
        (b'{"text": 3}\n', "`text` must be a string"),
        (b'{"messages": [{"who": "human", "says": "a b"}]}\n', "a `role` and a `content`"),
        (b'{"text": "a b"}\n{"text": "c\n', "line 2 .* is not valid JSON"),
        (b'{"text": "un caf\xe9 noir"}\n', "is not utf-8 text .* --encoding"),
    ],
    ids=["missing", "empty", "short", "no column", "a number", "other keys", "cut off", "not UTF-8"],
)
def test_bad_data_gets_a_message_and_spares_an_earlier_result(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "a.jsonl").write_bytes(content)
    (tmp_path / "result").write_text("earlier")
    assert main([*SMALL, "--data", str(tmp_path / "a.jsonl"), "--output", str(tmp_path / "result")]) == 2
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert [path.read_text() for path in tmp_path.glob("result*")] == ["earlier"]


@pytest.mark.parametrize(("template", "message"), [(None, "has none"), ("{{ raise_exception('no') }}", "a row: no")])
def test_a_chat_template_that_cannot_serve(tmp_path, capsys, template, message):
    assert main([*SMALL, *saved_model(tmp_path / "model", template), "--data", jsonl(tmp_path / "a", [CHAT])]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--packed", "need --data"), ("--weights bfloat16 --dtype float32", "cannot be"), ("--output .", "cannot write")],
)
def test_flags_that_cannot_work(capsys, flags, message):
    assert main([*SMALL, *flags.split()]) == 2
    assert message in capsys.readouterr().err
