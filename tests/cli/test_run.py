"""`rooftile run`, alone and under the launchers."""

import os
import subprocess
import sys
import zipapp

import pytest
from harness import DEVICE
from models import printed_as_ran

from rooftile.cli import main

TRAINING = """
import sys
assert "transformers" not in sys.modules
from models import tiny, trainer

run = trainer(tiny(), "output")
with open(f"{sys.argv[1]}-{run.args.process_index}", "w") as file:
    file.write(str(run.train().training_loss))
"""
ECHO = "import sys, neighbour; print(__name__, *sys.argv[1:]); sys.exit(3)"
SURROUNDINGS = """
import atexit, pickle, sys

class Record:
    pass

print(__file__, sys.argv, sys.path, sys._getframe().f_code.co_filename, sorted(globals()))
print(repr(__package__), __cached__, __spec__ and __spec__.name, type(__loader__), type(__builtins__))
atexit.register(lambda: print(sys.argv[0], pickle.dumps(Record())))
"""
LAUNCHERS = {
    "python": "",
    "torchrun": "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2",
    "accelerate": "-m accelerate.commands.launch --cpu --num_processes=1",
}


def python(folder, arguments):
    # This process's import path has the harness, and rooftile even if that is not installed.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [sys.executable, *arguments.split()], cwd=folder, env=variables, capture_output=True, text=True
    )


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """Restore the process-wide state that the command changes, since it normally has a process of its own."""
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.Trainer, "__init__", transformers.Trainer.__init__)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", [sys.path[0], *sys.path])
    yield
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize(
    "launcher", ["python", *(pytest.param(x, marks=pytest.mark.slow) for x in list(LAUNCHERS)[1:])]
)
def test_a_script_trains_the_same(launcher, tmp_path):
    if launcher != "python" and DEVICE.type != "cpu":
        pytest.skip("these ranks run on the CPU")
    (tmp_path / "train.py").write_text(TRAINING)
    plain = python(tmp_path, f"{LAUNCHERS[launcher]} train.py plain")
    ours = python(tmp_path, f"{LAUNCHERS[launcher]} -m rooftile run --without rope train.py ours")
    assert ours.returncode == plain.returncode == 0, ours.stderr + plain.stderr
    found, expected = ([float(x.read_text()) for x in sorted(tmp_path.glob(f"{name}-*"))] for name in ("ours", "plain"))
    assert found == pytest.approx(expected) and len(found) == 1 + (launcher == "torchrun")
    assert printed_as_ran(ours.stderr).count("mlp") == 1 and "rope" not in ours.stderr


@pytest.mark.parametrize("program", ["folder/echo.py", "-m echo"])
def test_the_script_gets_its_arguments_and_gives_its_status(program, in_process, tmp_path, capsys):
    folder = tmp_path if program.startswith("-m") else tmp_path / "folder"
    folder.mkdir(exist_ok=True)
    (folder / "echo.py").write_text(ECHO)
    (folder / "neighbour.py").touch()
    arguments = "--fp8 -m --help --version -- --without x"
    with pytest.raises(SystemExit, match="3"):
        main(["run", *program.split(), *arguments.split()])
    assert capsys.readouterr().out == f"__main__ {arguments}\n"


@pytest.mark.parametrize(
    ("flags", "program"),
    [
        ("", "./folder/__main__.py"),
        *(pytest.param("", x, marks=pytest.mark.slow) for x in ("-- link.py", "folder", "folder.pyz", "-m folder")),
        pytest.param("-P", "link.py", marks=pytest.mark.slow),
    ],
)
def test_the_script_sees_what_it_sees_under_python(flags, program, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/__main__.py").write_text(SURROUNDINGS)
    (tmp_path / "link.py").symlink_to("folder/__main__.py")
    zipapp.create_archive(tmp_path / "folder")
    plain, ours = (python(tmp_path, f"{flags} {command} {program} -- a") for command in ("", "-m rooftile run"))
    assert ours.stdout == plain.stdout and ours.stdout.startswith(str(tmp_path)) and "Record" in ours.stdout


def test_checkpointing_can_be_left_to_the_trainer(in_process, tmp_path, monkeypatch):
    (tmp_path / "empty.py").touch()
    monkeypatch.setattr("rooftile.cli.run.patch_trainers", lambda options: given.append(options))
    given = []
    main(["run", "--without", "checkpoint", "--without", "graphs", "empty.py"])
    assert given == [{"checkpoint": None, "graphs": False}]


def test_an_interrupt_keeps_its_traceback(in_process, tmp_path):
    (tmp_path / "loop.py").write_text("raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        main(["run", "loop.py"])


@pytest.mark.parametrize("script", ["", "raise SystemExit"])
def test_it_says_if_nothing_was_patched(script, in_process, tmp_path, capsys):
    (tmp_path / "loop.py").write_text(script)
    assert main(["run", "loop.py"]) == 0
    assert "nothing was patched" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a script"),
        ("torchrun x.py", "goes first"),
        (".", "holds no __main__.py"),
        ("-m absent.x", "no module absent"),
        ("-m json.absent", "no module json.absent"),
    ],
)
def test_nothing_to_run(arguments, message, in_process, capsys):
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
