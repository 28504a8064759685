"""Every format of `rooftile compare --data` reaches the model as it is written, or gets a message."""

import gzip
import json
import re

import pytest
import transformers
from models import tiny

from rooftile.bench import training
from rooftile.cli import main

datasets = pytest.importorskip("datasets")

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ prefix }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


CALLS = [{"name": "book", "arguments": {"day": "2024-01-02", "seats": "007"}}]
TOOL_USE = {"messages": [user("q"), {"role": "assistant", "tool_calls": CALLS}], "tools": [{"name": "book"}]}
TOOL_USE_TEXT = f'[{{"name": "book"}}]<user>q<assistant>{json.dumps(CALLS)}'
SHARE_GPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
GOOD, BAD = "<user>q<assistant>a", "<user>q<assistant>b"
# Each row, and the texts that it must become.
ROWS = [
    ({"text": "007"}, ["007"]),
    ({"TEXT": "2024-01-02", "id": 1}, ["2024-01-02"]),
    ({"messages": [user([{"type": "text", "text": "q"}]), assistant("007")]}, ["<user>q<assistant>007"]),
    ({"messages": [user("q"), assistant("a")], "chat_template_kwargs": {"prefix": "!"}}, [f"!{GOOD}"]),
    (TOOL_USE, [TOOL_USE_TEXT]),
    (TOOL_USE | {"tools": json.dumps(TOOL_USE["tools"])}, [TOOL_USE_TEXT]),
    ({"conversations": SHARE_GPT, "system": "s"}, [f"<system>s{GOOD}"]),
    ({"prompt": "q", "completion": " a"}, ["q a"]),
    ({"prompt": "q", "completion": " b", "label": False}, ["q b"]),
    ({"prompt": [user("q")], "completion": [assistant("a")]}, [GOOD]),
    ({"prompt": "q", "chosen": " a", "rejected": " b"}, ["q a", "q b"]),
    ({"chosen": "q a", "rejected": "q b"}, ["q a", "q b"]),
    ({"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]}, [GOOD, BAD]),
    ({"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, [GOOD, BAD]),
    ({"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [assistant("b")]}, [GOOD, BAD]),
    ({"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": SHARE_GPT[1] | {"value": "b"}}, [GOOD, BAD]),
    ({"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}, ["q\na\nb"]),
    ({"instruction": "i", "input": "", "output": "o"}, ["i\n\no"]),
    ({"instruction": "i", "input": "n", "output": "o", "history": [["h", "k"]]}, ["h\n\nk\n\ni\n\nn\n\no"]),
]
ALL_TEXTS = [text for _, texts in ROWS for text in texts]
PAIRS = ["né, so;007", 'say "x"\nnowNA']


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny(vocab_size=384, max_position_embeddings=256).save_pretrained(folder)
    transformers.ByT5Tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def texts(model, monkeypatch):
    """Return a function from a path and a count to the first texts that the command trains on."""
    batches = []
    monkeypatch.setattr(training, "train", lambda *args: batches.extend(args[1]) or training.Training([1.0], 1.0, 1))

    def run(path, count, *flags):
        assert (
            main(["compare", "--model", model, "--data", str(path), "--steps=1", f"--batch-size={count}", *flags]) == 0
        )
        # This tokenizer's tokens are bytes, after three special ones.
        return [bytes(x - 3 for x in row if x >= 3).decode() for row in batches[0]["input_ids"].tolist()]

    return run


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz", "folder/train.jsonl"])
def test_rows_of_every_format_in_one_file(name, texts, tmp_path):
    rows = [row for row, _ in ROWS]
    content = (json.dumps(rows, indent=1) if name == "a.json" else jsonl(*rows)).encode()
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert texts(tmp_path / name.split("/")[0], len(ALL_TEXTS)) == ALL_TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt,completion\n"né, so;",007\n"say ""x""\nnow",NA\n', PAIRS),
        ("a.csv", '\ufeffid;Prompt; Completion\r\n1;"né, so;";007\r\n;;\r\n2;"say ""x""\r\nnow";NA\r\n', PAIRS),
        ("a.tsv", 'prompt\tcompletion\nné, so;\t007\n"say ""x""\nnow"\tNA', PAIRS),
        ("A.CSV", 'TEXT\nyes, no; maybe\n"1,50"\n', ["yes, no; maybe", "1,50"]),
        ("a.csv", "text,prompt,completion\nt t,,\n,q,a\n", ["t t", "qa"]),
        ("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""q""}]"\n', ["<user>q"]),
        ("a.txt", "first line\r\n\r\n  007\r\n", ["first line", "  007"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
    ],
    ids=["commas", "semicolons", "tabs", "one column", "mixed", "JSON in a cell", "lines", "strings"],
)
def test_tables_and_lines(name, content, expected, texts, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert texts(tmp_path / name, len(expected)) == expected


@pytest.mark.parametrize("whole_folder", [False, True])
def test_parquet(whole_folder, texts, tmp_path):
    rows = [{"messages": [user("q") | {"tool_calls": None}, assistant(None) | {"tool_calls": CALLS}]}]
    datasets.Dataset.from_list([row | {"tools": TOOL_USE["tools"]} for row in rows]).to_parquet(tmp_path / "a.parquet")
    assert texts(tmp_path if whole_folder else tmp_path / "a.parquet", 1) == [TOOL_USE_TEXT]


def test_a_table_in_a_named_encoding(texts, tmp_path):
    (tmp_path / "a.csv").write_text("id;text\n1;Zażółć\n", "cp1250")
    assert texts(tmp_path / "a.csv", 1, "--encoding", "cp1250") == ["Zażółć"]


def test_rows_that_are_left_out_are_counted(texts, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl({"text": "a b"}, {"text": ""}, {"text": None}, TOOL_USE))
    assert texts(tmp_path / "a.jsonl", 2) == ["a b", TOOL_USE_TEXT]
    assert re.search("1 as text, 1 as messages; 2 left out .* line 2 of", capsys.readouterr().out)


def test_a_template_that_ignores_tools_is_named(tmp_path, capsys):
    tiny(vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer(chat_template="{{ messages[0].content }} and so on").save_pretrained(tmp_path)
    (tmp_path / "a.jsonl").write_text(jsonl(TOOL_USE))
    assert main(["compare", "--model", str(tmp_path), "--data", str(tmp_path / "a.jsonl"), "--steps=1"]) == 0
    assert re.findall("ignores `(.*)`", capsys.readouterr().err) == ["tools", "tool_calls"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl({"text": "a b"}, {"question": "q"}), "line 2 .* has question. A row needs"),
        ("a.jsonl", jsonl({"prompt": "q", "completion": 7}), "`completion` must be a string, and is 7"),
        ("a.jsonl", jsonl({"messages": [user([{"type": "image"}])]}), "not of type `text`"),
        ("a.jsonl", jsonl(TOOL_USE | {"tools": "book"}), "`tools` is a string that is not valid JSON"),
        ("a.jsonl", jsonl({"text": "cut \ud83d"}), "line 1 .* half of a character"),
        ("a.json", "[1]", "row 1 .* must be an object"),
        ("a.csv", "My data\ntext\na b\n", "must name its columns, and is 'My data'"),
        ("a.csv", "prompt,completion\nq,yes, sure\n", "line 2 .* has 3 cells, and its header has 2"),
        ("a.csv", 'text\n"open\n', "not valid CSV"),
        ("a.csv", "text,Text\na,b\n", "more than one `text`"),
        ("a.csv", "", "is empty"),
        ("a.csv", "t\0e\0x\0t\0", "NUL characters.* --encoding"),
        ("a.parquet", "text", "cannot read .*[Pp]arquet"),
        ("a.md", "words", "suffix gives its format"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value)[:20],
)
def test_what_cannot_be_used_is_named(name, content, message, model, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    assert main(["compare", "--model", model, "--data", str(tmp_path / name)]) == 2
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
