"""Files that the first release wrote open whole, and its JSON has lost no key."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from crosscheck import cli
from crosscheck.testing import DualLayerError, Failure, replay

RELEASE = Path(__file__).parent / "eae3a6a"
COMMANDS = json.loads((RELEASE / "commands.json").read_text())
# These say what was decided. The other values are times, roundings and a solver's choices.
DECISIONS = {"format", "version", "ok", "examples", "verdict", "certified", "proved", "unsound"}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))


def run(name):
    arguments = [*COMMANDS[name].split(), "--json"]
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), result.stderr


def printed_by_the_release(name):
    return json.loads((RELEASE / f"json/{name}.json").read_text())


def differences(released, today, path="", key=None):
    """Keys that are gone, values of another type, and other decisions."""
    if type(released) is not type(today):
        yield f"{path} was {released!r}, and is {today!r}"
    elif isinstance(released, dict):
        yield from (f"{path}/{name} is gone" for name in released.keys() - today.keys())
        for name in released.keys() & today.keys():
            yield from differences(released[name], today[name], f"{path}/{name}", name)
    elif isinstance(released, list):
        if released and not today:
            yield f"{path} is empty"
        for index, pair in enumerate(zip(released, today, strict=False)):
            yield from differences(*pair, f"{path}/{index}", key)
    elif key == "proved" and isinstance(released, float):
        return  # an audit's is a bound, and no decision
    elif key in DECISIONS and released != today:
        yield f"{path} was {released!r}, and is {today!r}"


def test_certificates_are_proved_again():
    released, today = printed_by_the_release("recheck"), run("recheck")[0]
    assert len(today["certificates"]) == 7
    for old, new in zip(released["certificates"], today["certificates"], strict=True):
        assert new["proved"]
        assert (new["file"], new["bound"]) == (old["file"], pytest.approx(old["bound"], abs=1e-8))


@pytest.mark.parametrize(("name", "bound"), [("neurons", 0.04725978), ("region", 2.201269e-5)])
def test_certificates_of_version_2_are_proved_again(name, bound, monkeypatch):
    monkeypatch.chdir(RELEASE.with_name("certificates-2"))
    arguments = ["recheck", "net.onnx", f"{name}.json", "--query", "holds.vnnlib", "--json"]
    result = json.loads(CliRunner().invoke(cli.app, arguments).stdout)
    assert (result["ok"], result["query"]["left"]) == (True, 0)
    assert result["certificates"][0]["bound"] == pytest.approx(bound, abs=1e-8)


def test_a_certificate_with_empty_nodes_is_proved_again(monkeypatch):
    monkeypatch.chdir(RELEASE.with_name("certificates-2"))
    arguments = ["recheck", "refined.onnx", "refined.json", "--json"]
    (result,) = json.loads(CliRunner().invoke(cli.app, arguments).stdout)["certificates"]
    assert result["bound"] == pytest.approx(0.00184812, abs=1e-8)


@pytest.mark.parametrize("finished", [12, 5])
def test_certify_resumes_from_the_records(finished):
    records = Path("records.jsonl")
    lines = records.read_text().splitlines(keepends=True)
    records.write_text("".join(lines[: 1 + finished]))
    result, notes = run("certify")
    assert f"already holds {finished} example(s)" in notes
    assert printed_by_the_release("certify").items() <= result.items()
    resumed = records.read_text().splitlines(keepends=True)
    assert (resumed[: 1 + finished], len(resumed)) == (lines[: 1 + finished], len(lines))


def test_training_resumes_from_the_checkpoint_and_extends_the_log():
    before = Path("run/log.jsonl").read_text().splitlines()
    assert "resuming after epoch 2" in run("train")[1]
    *kept, added = Path("run/log.jsonl").read_text().splitlines()
    assert kept == before
    # Only the same weights, optimiser's state and draws repeat the release's own third epoch.
    expected, added = printed_by_the_release("train")["log"][2], json.loads(added)
    for key in expected.keys() - {"seconds", "cpu_seconds"}:
        assert added[key] == pytest.approx(expected[key], abs=1e-5), key


def test_a_failure_replays_and_is_saved_again_without_loss():
    with pytest.raises(DualLayerError, match="dual inequality") as raised:
        replay("failure.json", runpy.run_path("own_code.py")["LowChord"])
    assert "by 0.25" in raised.value.failure.message
    replay("failure.json", "relu")
    Failure.load("failure.json").save("again.json")
    released, again = (json.loads(Path(n).read_text()) for n in ("failure.json", "again.json"))
    for key, value in released.items():
        assert value.items() <= again[key].items() if type(value) is dict else value == again[key]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_json_has_every_released_key_and_the_same_decisions(name):
    Path("records.jsonl").unlink()
    shutil.rmtree("run")
    assert not list(differences(printed_by_the_release(name), run(name)[0]))


def test_a_text_classifier_gives_its_verdicts_again(monkeypatch):
    monkeypatch.chdir(RELEASE.parent / "text-1")
    arguments = "certify-text . --data rows.csv --synonyms list.csv --budget 1 --json"
    today = json.loads(CliRunner().invoke(cli.app, arguments, catch_exceptions=False).stdout)
    assert not list(differences(json.loads(Path("certify-text.json").read_text()), today))
