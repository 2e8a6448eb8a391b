"""`dualcheck train`: what it writes, how it resumes, and how it stops."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn
from typer.testing import CliRunner

import fastdual
from crosscheck import cli
from crosscheck.common.outputs import locked_folder
from crosscheck.common.terminal import OVER_THE_REALS
from crosscheck.train import command
from crosscheck.train.architectures import ARCHITECTURES, with_batch_norm
from crosscheck.train.data import Examples, draw_epoch, load_splits, shifted
from crosscheck.train.distributed import World
from crosscheck.train.evaluation import evaluate
from crosscheck.train.recipe import Job, Recipe
from tests.sweep import SWEEP

ROOT = Path(__file__).parents[3]
CHECKPOINT = "checkpoint.safetensors"
MODELS = """
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))

def noisy():
    layers = plain()
    return nn.Sequential(*layers[:2], nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), layers[3])

def poisoned():
    model, steps = plain(), iter(range(100))
    model[1].weight.register_hook(lambda g: g * torch.nan if next(steps) == 4 else g)
    return model

def unsupported():
    return nn.Sequential(plain(), nn.BatchNorm1d(2, track_running_stats=False))

def number():
    return 3
"""
# Dies with half of the second checkpoint on the disk.
KILLED = """
import os, signal
from crosscheck.cli import main

def fsync(file, calls=iter(range(100))):
    if next(calls) == 2:
        os.ftruncate(file, os.fstat(file).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
main()
"""
BUSY = "--method crown-ibp --ibp-epochs 1 --focus 0.5 --shift 1 --clean-weight 0.3"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    """Noisy 4×4 images whose top or bottom half is the brighter."""
    rng = np.random.default_rng(0)
    y = np.arange(49) % 2
    x = 0.5 * rng.random((49, 1, 4, 4)) + 0.4 * (
        np.arange(4)[:, None] // 2 == y[:, None, None, None]
    )
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    if "draws" not in request.node.name:
        monkeypatch.setattr(command, "curves_png", lambda logs: b"")  # it takes a second


def arguments(architecture="models.py:plain", options=""):
    return (
        f"train {architecture} --data data.npz --eps 0.1 --clip 0 1 --out run --epochs 3 "
        f"--batch-size 16 --rate 0.03 --json {options}"
    ).split()


def run(words, status=0):
    result = CliRunner().invoke(cli.app, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if status == 0 else result.stderr


def tensors(out="run"):
    return safetensors.torch.load(Path(out, CHECKPOINT).read_bytes())


def logged(out="run"):
    entries = map(json.loads, Path(out, "log.jsonl").read_text().splitlines())
    return [{k: v for k, v in entry.items() if "seconds" not in k} for entry in entries]


def test_it_trains_logs_draws_and_exports_what_certify_and_check_read():
    result = run(arguments("cnn", "--epochs 4 --eps 0.17 --validation 9"))
    assert (result["format"], result["version"]) == ("dualcheck-train", 1)
    assert (result["split"], result["examples"], result["clean_error"]) == ("validation", 9, 0)
    log = logged()
    assert [entry["epoch"] for entry in log] == [1, 2, 3, 4]
    assert 0 < log[0]["train_eps"] < log[-1]["train_eps"] == 0.17
    assert all(e["clean_error"] <= e["attacked_error"] <= e["certified_error"] for e in log)
    assert log[-1]["clean_loss"] < log[-1]["robust_loss"] < log[0]["robust_loss"]
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    common = ["run/model.onnx", "--data", "data.npz", "--eps", "0.17", "--clip", "0", "1", "--json"]
    counts = run(["certify", *common, "--select", "40:"])
    assert 0 < counts["certified"] == round(9 * (1 - result["certified_error"]))
    assert run(["check", *common, "--select", "0"])["ok"]


@pytest.mark.parametrize("certify_by", ["crown", "interval"])
def test_a_nan_output_is_an_error_of_every_kind(certify_by):
    # Ten such layers overflow even float64, and argmax takes the NaN for class 0, the label.
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11))).requires_grad_(False)
    for layer in model:
        layer.weight.fill_(1e38)
    model[-1].weight[:, 1] *= -1
    examples = Examples(torch.ones(1, 2), torch.tensor([0]))
    recipe = Recipe("mlp", eps=0.1, train_eps=0.1)
    job = Job(recipe, Path("data.npz"), Path("run"), certify_by=certify_by)
    graph = fastdual.trace(model, torch.zeros(1, 2))
    assert graph(examples.x.double()).isnan().all()
    scores = evaluate(graph, examples, job, World(torch.device("cpu")), lambda count: None)
    assert scores["clean_error"] == scores["attacked_error"] == scores["certified_error"] == 1


def test_a_run_starts_from_the_weights_of_an_earlier_one():
    run(arguments(options="--epochs 1"))
    later = "--epochs 1 --rate 1e-9 --seed 1 --out later --select :20 --start-from"
    assert "does not exist" in run(arguments(options=f"{later} nowhere"), status=2)
    assert "do not fit" in run(arguments("mlp", f"{later} run"), status=2)
    run(arguments(options=f"{later} run"))
    weights = {name: t for name, t in tensors().items() if name.startswith("model.")}
    assert weights
    for name, weight in weights.items():
        assert (tensors("later")[name] - weight).abs().max() < 1e-6


def test_batch_norm_is_trained_then_frozen_and_folded_into_the_export():
    options = "--batch-norm --method ibp --epochs 1 --evaluate 1 --evaluate-last 1"
    run(arguments("cnn", options))
    later = f"{options} --start-from run --out later"
    assert "--batch-norm if" in run(arguments("cnn", later.replace("--batch-norm", "")), status=2)
    run(arguments("cnn", f"{later} --freeze-batch-norm"))
    first, second = (
        {k.removeprefix("model."): t for k, t in tensors(out).items() if k.startswith("model.")}
        for out in ("run", "later")
    )
    for norm in ("norm1", "norm2", "norm3"):
        assert first[f"{norm}.running_mean"].any()
        assert torch.equal(first[f"{norm}.running_mean"], second[f"{norm}.running_mean"])
        assert not torch.equal(first[f"{norm}.weight"], second[f"{norm}.weight"])
    model, x = with_batch_norm(ARCHITECTURES["cnn"]((1, 4, 4), 2)).eval(), torch.rand(5, 1, 4, 4)
    model.load_state_dict(second)
    exported = fastdual.load_onnx("later/model.onnx")
    torch.testing.assert_close(exported(x), model(x))
    assert len(exported.nodes) == len(model) + 1 - 3


def test_a_checkpoint_that_lacks_a_setting_had_its_default(monkeypatch):
    words, save = arguments("mlp", "--method ibp --epochs 1"), command.save_checkpoint

    def save_without(path, checkpoint):
        settings = {k: v for k, v in checkpoint.settings.items() if "batch_norm" not in k}
        save(path, replace(checkpoint, settings=settings))

    monkeypatch.setattr(command, "save_checkpoint", save_without)
    assert run(words) == run(words)
    assert "--batch-norm False (now True)" in run([*words, "--batch-norm"], status=2)


def test_robust_training_certifies_what_standard_training_does_not():
    options = "--epochs 1 --epoch-size 800 --rate 0.01 --evaluate 1 --certify-by interval --method "
    standard = run(arguments("mlp", options + "standard"))
    robust = run(arguments("mlp", options + "ibp --out robust"))
    assert standard["clean_error"] == robust["clean_error"] == 0
    assert standard["certified_error"] > 0.5 > 0.2 > robust["certified_error"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_run_killed_while_it_writes_resumes_and_equals_an_unbroken_one():
    words = arguments("models.py:noisy", BUSY)
    killed = subprocess.run([sys.executable, "-c", KILLED, *words], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(logged()) == 1
    assert Path("run", f".{CHECKPOINT}.partial").exists()
    resumed = run(words)
    run([*words, "--out", "unbroken"])
    torch.testing.assert_close(tensors(), tensors("unbroken"), rtol=0, atol=0)
    assert logged() == logged("unbroken")
    assert Path("run/model.onnx").read_bytes() == Path("unbroken/model.onnx").read_bytes()
    assert not list(Path("run").glob("*.partial"))
    # A finished run trains no more, and writes again what a kill kept from it.
    for name in ("log.jsonl", "model.onnx"):
        Path("run", name).unlink()
    assert run(words) == resumed
    assert logged() == logged("unbroken")
    assert Path("run/model.onnx").exists()


# A thread of the process group that outlives the interpreter aborts the process, now and then.
NAMING_THREADS = """
import os
from pathlib import Path
from crosscheck.cli import main

try:
    main()
finally:
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    Path(f"threads{os.environ['RANK']}").write_text("".join(names))
"""


def under_torchrun(words):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    program = ["--no-python", sys.executable, "-c", NAMING_THREADS]
    done = subprocess.run(
        [*torchrun, *local, *program, *words],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
    )
    threads = [path.read_text() for path in Path().glob("threads?")]
    assert threads
    assert "gloo" not in "".join(threads)
    return done


@pytest.mark.skipif(not SWEEP, reason="it is slow, and the next test runs torchrun too")
def test_a_failure_under_torchrun_leaves_no_thread_behind():
    done = under_torchrun(arguments("models.py:poisoned"))
    assert (done.returncode, "the gradient became NaN" in done.stderr) == (1, True)


def test_two_processes_under_torchrun_train_as_one_does():
    words = arguments(options=BUSY)
    done = under_torchrun(words)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(OVER_THE_REALS) == 1
    together, alone = json.loads(done.stdout), run([*words, "--out", "alone"])
    torch.testing.assert_close(tensors(), tensors("alone"), rtol=1e-3, atol=1e-5)
    assert together["examples"] == alone["examples"] == 49
    for ours, theirs in zip(logged(), logged("alone"), strict=True):
        assert ours.pop("method") == theirs.pop("method")
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    message = run(arguments("models.py:poisoned"), status=1)
    assert "the gradient became NaN in step 2 of epoch 2" in message
    assert "still holds epoch 1" in message
    kept = tensors()
    assert all(tensor.isfinite().all() for tensor in kept.values())
    loss = fastdual.robust_loss
    monkeypatch.setattr(fastdual, "robust_loss", lambda *a, **k: loss(*a, **k) * torch.nan)
    assert "the loss became NaN in step 1 of epoch 2" in run(arguments("models.py:poisoned"), 1)
    torch.testing.assert_close(tensors(), kept, rtol=0, atol=0)
    assert len(logged()) == 1
    assert not Path("run/model.onnx").exists()


def test_an_absurd_rate_stops_the_run():
    assert "no epoch had finished" in run(arguments(options="--rate 1e30"), status=1)


def test_a_checkpoint_that_is_not_this_runs_is_refused_and_kept():
    words = arguments(options="--epochs 1")
    run(words)
    path = Path("run", CHECKPOINT)
    good = path.read_bytes()
    assert "--rate 0.03 (now 0.1)" in run([*words, "--rate", "0.1"], status=2)
    assert "other data" in run([*words, "--select", "1:"], status=2)
    with locked_folder(Path("run")):
        assert "another run" in run(words, status=2)
    with safe_open(path, "pt") as file:
        newer = safetensors.torch.save(tensors(), file.metadata() | {"version": "2"})
    for content, message in [
        (newer, "version 2"),
        (good[:-8], "cannot be read"),
        (good[:-1] + bytes([good[-1] ^ 1]), "damaged"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not a dualcheck checkpoint"),
    ]:
        path.write_bytes(content)
        assert message in run(words, status=2)
        assert path.read_bytes() == content
    path.write_bytes(good)
    Path("models.py").write_text(MODELS.replace("8", "9"))
    assert "do not fit the architecture" in run(words, status=2)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("resnet", "", "give one of mlp, cnn"),
        ("absent.py:f", "", "does not load"),
        ("models.py:number", "", "returns a torch.nn.Module"),
        ("models.py:unsupported", "", "has no running statistics"),
        ("mlp", "--data absent.npz", "no such file"),
        ("mlp", "--eps nan", "--eps is nan"),
        ("mlp", "--epochs 0", "--epochs is 0"),
        ("mlp", "--ramp 1 4", "--ramp is"),
        ("mlp", "--focus 1", "--focus is 1"),
        ("mlp", "--method standard --ibp-epochs 1", "a robust --method"),
        ("transformer", "--batch-norm", "is for mlp and cnn"),
        ("mlp", "--batch-norm --batch-size 1", "two examples in each process"),
        ("mlp", "--freeze-batch-norm", "needs a model with BatchNorm"),
        ("mlp", "--validation 49", "fewer than the 49"),
        ("mlp", "--clip 0 0.5", "outside clip"),
        ("mlp", "--device abacus", "--device abacus"),
        ("mlp", "--out data.npz", "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_training(architecture, options, message):
    said = run(arguments(architecture, options), status=2)
    assert message in said
    assert said.count("\n") == 1
    assert not Path("run").exists()


def test_focus_favours_difficult_examples_without_bias():
    difficulty, generator = torch.tensor([0.9, 0.1, 0, 0]), torch.Generator().manual_seed(0)
    recipe = Recipe("mlp", 0, 0, focus=0.8, epoch_size=40_000)
    order, weights = draw_epoch(recipe, difficulty, generator)
    assert (order.bincount() / 40_000).tolist() == pytest.approx([0.77, 0.13, 0.05, 0.05], abs=0.01)
    assert (order.bincount(weights) / 40_000).tolist() == pytest.approx([0.25] * 4, abs=0.02)
    order, weights = draw_epoch(Recipe("mlp", 0, 0), difficulty, generator)
    assert (sorted(order.tolist()), weights.tolist()) == ([0, 1, 2, 3], [1] * 4)


def test_a_shift_is_in_pixels_along_both_axes():
    dot = nn.functional.pad(torch.ones(200, 1, 1, 1), (8, 8, 3, 3))
    moved = shifted(dot, 2, torch.Generator().manual_seed(0))[:, 0]
    for axis, middle in ((1, 8), (2, 3)):
        moves = moved.sum(axis) @ torch.arange(-middle, middle + 1.0)
        assert set(moves.tolist()) == {-2, -1, 0, 1, 2}


def test_the_attack_and_the_schedule_shape_the_weights_and_l1_shrinks_them():
    options = ["", "--attack-weight 0.5", "--attack-weight 0.5 --combine losses", "--l1 10"]
    options += ["--attack-weight 0.5 --attack-steps 4", "--cool-down 0.2"]
    sizes = []
    for number, own in enumerate(options):
        common = f"--out {number} --method ibp --epochs 1 --ramp 0 0 --eps 0.3 --evaluate 1"
        run(arguments(options=f"{common} --evaluate-last 1 {own}"))
        sizes.append(tensors(str(number))["model.1.weight"].abs().sum().item())
    assert len(set(sizes)) == len(options)
    assert sizes[3] == min(sizes)


def test_random_validation_holds_out_the_same_random_examples_for_every_seed():
    def held_out(**options):
        job = Job(Recipe("mlp", 0.1, 0.1, validation=9, **options), Path("data.npz"), Path("run"))
        splits = load_splits(job, (1, 4, 4), 2)
        assert len(torch.cat([splits.training.x, splits.evaluation.x]).unique(dim=0)) == 49
        return splits.evaluation.digest()

    assert (
        held_out() != held_out(random_validation=True) == held_out(random_validation=True, seed=1)
    )
