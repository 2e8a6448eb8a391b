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
from collections import Counter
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
SWAPS = {"all": 0, "common": 2}  # how often training must have met both words of a swap
SHARED = "--width 8 --batch-size 128"
RECIPES = {
    ("common", "robust"): "--method ibp --rate 0.005",
    ("common", "standard"): "--method standard --epochs 2 --rate 0.009",
    ("all", "robust"): "--method ibp --rate 0.009",
    ("all", "standard"): "--method standard --epochs 2 --rate 0.009",
}
NEUTRAL = 2  # on the treebank's scale from 0 to 4
BLANKS = 15
BUDGETS = None, 6, 3, 1
EFFORT = Effort("crown-ibp", enumerate=100)


def write_tables(sst: Path, out: Path, least: int) -> None:
    """A swap counts if the training sentences have each of its two words at least `least` times."""

    def load(name: str):
        return json.loads(gzip.decompress((sst / f"{name}.json.gz").read_bytes()))

    def write(name: str, rows: list) -> None:
        with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)

    def choices(word: str, others: list[str]) -> list[str]:
        kept = [other for other in others if min(seen[word.lower()], seen[other.lower()]) >= least]
        return [word, *kept]

    def text_of(row: dict) -> str:
        """The sentence, with its own substitutes: a {good|fine|nice} film."""
        pairs = zip(row["sentence"].split(" "), row["candidates"], strict=True)
        places = (choices(word, own[1:]) for word, own in pairs)
        return " ".join(f"{{{'|'.join(own)}}}" if own[1:] else own[0] for own in places)

    train = load("train")
    seen = Counter(word for row in train for word in row["sentence"].lower().split(" "))
    names = "text", "label"
    write("train", [names, *((row["sentence"], row["label"]) for row in train), *lexicon(train)])
    for name in ("dev", "test"):
        write(name, [names, *((text_of(row), row["label"]) for row in load(name))])
    write("synonyms", [choices(*pair) for pair in load("synonyms").items() if is_word(pair[0])])


def lexicon(train: list[dict]) -> Iterator[tuple[str, int]]:
    """Two rows for each word of the training sentences that the annotators did not rate neutral.

    The classifiers take a mean, so blanks give the word the weight that it has in a sentence.
    """
    rated = (
        pair
        for row in train
        for pair in zip(row["sentence"].lower().split(" "), row["word_labels"], strict=True)
    )
    words = sorted({(word, int(rating > NEUTRAL)) for word, rating in rated if rating != NEUTRAL})
    for number, (word, label) in enumerate(2 * words):
        before = number % (BLANKS + 1)
        yield "_ " * before + word + " _" * (BLANKS - before), label


def certified(model: TextClassifier, run: Path, table: Path) -> Iterator[dict]:
    """For each budget, what `certify-text --json` prints. It is kept in the run's folder."""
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
    for swaps, least in SWAPS.items():
        (arguments.out / swaps).mkdir(parents=True, exist_ok=True)
        write_tables(arguments.sst, arguments.out / swaps, least)
    lines = [f"run | clean | averaged mixing | attacked / certified at the budgets {BUDGETS}"]
    bodies = {}
    for (swaps, training), recipe in RECIPES.items():
        out = arguments.out / swaps
        files = "--data", out / "train.csv", "--synonyms", out / "synonyms.csv"
        for architecture in ARCHITECTURES:
            run, options = out / f"{architecture}-{training}", f"{recipe} {SHARED}".split()
            dualcheck("train-text", architecture, *files, "--out", run, *options)
            model = TextClassifier.load(run)
            # A trace belongs to its module, so this traces each length of sentence only once.
            body = bodies.setdefault(architecture, model.body)
            body.load_state_dict(model.body.state_dict())
            model.body = body
            results = list(certified(model, run, out / "test.csv"))
            clean, averaged = results[0]["clean_accuracy"], results[0]["averaged_accuracy"]
            cells = [f"{swaps}/{run.name}", f"{clean:.1%}", f"{averaged:.1%}" if averaged else ""]
            cells += [
                f"{r['attacked_accuracy']:.1%} / {r['certified_accuracy']:.1%}" for r in results
            ]
            lines.append(" | ".join(cells))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
