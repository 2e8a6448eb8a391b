"""Text classifiers on the Stanford Sentiment Treebank: python examples/train_sst.py SST OUT

SST holds train, dev, test and synonyms, each as .json.gz; docs/text.md says what they are. The
script writes them to OUT as tables, trains each architecture normally and robustly, and prints the
accuracies on the test sentences. It resumes if it is run again.
"""

import argparse
import csv
import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path

from train_mnist import dualcheck

from crosscheck.common.outputs import write_bytes
from crosscheck.data.sentences import is_word
from crosscheck.text.certify import certify_text
from crosscheck.text.classifier import TextClassifier
from crosscheck.text.corpus import Corpus
from crosscheck.text.verdicts import Effort

ARCHITECTURES = "bag-of-words", "fourier-transformer", "transformer"
RECIPES = {
    "standard": "--method standard --epochs 2",
    "robust": "--method ibp --attack-weight 0.5 --rate 0.015",
}
BUDGETS = None, 6, 3, 1
EFFORT = Effort("crown-ibp", enumerate=100)


def write_tables(sst: Path, out: Path) -> None:
    def load(name: str):
        return json.loads(gzip.decompress((sst / f"{name}.json.gz").read_bytes()))

    def write(name: str, rows: list) -> None:
        with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)

    for name in ("train", "dev", "test"):
        write(name, [("text", "label"), *((text_of(row), row["label"]) for row in load(name))])
    write("synonyms", [[word, *own] for word, own in load("synonyms").items() if is_word(word)])


def text_of(row: dict) -> str:
    """The sentence, with its own substitutes if it has any: a {good|fine|nice} film."""
    if "candidates" not in row:
        return row["sentence"]
    pairs = zip(row["sentence"].split(" "), row["candidates"], strict=True)
    return " ".join(f"{{{'|'.join([word, *own[1:]])}}}" if own[1:] else word for word, own in pairs)


def certified(run: Path, table: Path) -> Iterator[dict]:
    """For each budget, what `certify-text --json` prints. It is kept in the run's folder.

    The classifier is loaded once, so that each length of sentence is traced once.
    """
    model = TextClassifier.load(run)
    for budget in BUDGETS:
        path = run / f"budget-{budget}.json"
        if not path.exists():
            start = time.process_time()
            result = certify_text(model, Corpus(table), budget, EFFORT)
            result["cpu_seconds"] = time.process_time() - start
            write_bytes(path, json.dumps(result).encode())
        yield json.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst", type=Path, help="the folder of the four files")
    parser.add_argument("out", type=Path, help="the folder for the tables and the runs")
    arguments = parser.parse_args()
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    write_tables(arguments.sst, out)
    files = "--data", out / "train.csv", "--synonyms", out / "synonyms.csv"
    lines = [f"model | clean | averaged mixing | attacked / certified at the budgets {BUDGETS}"]
    for architecture in ARCHITECTURES:
        for training, recipe in RECIPES.items():
            run = out / f"{architecture}-{training}"
            dualcheck("train-text", architecture, *files, "--out", run, *recipe.split())
            results = list(certified(run, out / "test.csv"))
            clean, averaged = results[0]["clean_accuracy"], results[0]["averaged_accuracy"]
            cells = [run.name, f"{clean:.1%}", "" if averaged is None else f"{averaged:.1%}"]
            cells += [
                f"{r['attacked_accuracy']:.1%} / {r['certified_accuracy']:.1%}" for r in results
            ]
            lines.append(" | ".join(cells))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
