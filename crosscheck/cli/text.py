"""The arguments of `dualcheck train-text` and `dualcheck certify-text`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from crosscheck.cli.options import Encoding, Json
from crosscheck.cli.status import exit_status
from crosscheck.cli.train import Combine, Method
from crosscheck.common.limits import MAX_ENUMERATED
from crosscheck.text.recipe import TextRecipe


class Architecture(StrEnum):
    BAG_OF_WORDS = "bag-of-words"
    TRANSFORMER = "transformer"
    FOURIER_TRANSFORMER = "fourier-transformer"


class Bound(StrEnum):
    INTERVAL = "interval"
    CROWN_IBP = "crown-ibp"
    CROWN = "crown"


Table = Annotated[Path, Option("--data", help="A CSV table of sentences and labels.")]
Synonyms = Annotated[
    Path | None,
    Option(metavar="FILE", help="Lines of a word and its substitutes, or a .json object of lists."),
]
Budget = Annotated[
    int | None, Option(metavar="K", help="The most words that may change.  [default: any number]")
]
Text = Annotated[str, Option(metavar="NAME", help="The column of sentences.")]
Label = Annotated[str, Option(metavar="NAME", help="The column of labels.")]


def train_text(
    architecture: Annotated[Architecture, Argument(help="What follows the embeddings.")],
    data: Table,
    out: Annotated[Path, Option(help="The folder to write to, and to resume from.")],
    synonyms: Synonyms = None,
    budget: Budget = None,
    method: Annotated[Method, Option(help="The bound to train on, if any.")] = Method.IBP,
    attack_weight: Annotated[
        float, Option(help="An attack's share of the robust loss, beside the bound.")
    ] = TextRecipe.attack_weight,
    combine: Annotated[
        Combine, Option(help="What the attack and the bound mix.")
    ] = Combine.MARGINS,
    clean_weight: Annotated[
        float, Option(help="The clean loss's share of the loss.")
    ] = TextRecipe.clean_weight,
    epochs: Annotated[int, Option(help="Each ends with a checkpoint.")] = TextRecipe.epochs,
    ramp: Annotated[
        tuple[float, float],
        Option(metavar="START END", help="Substitutes move out to their places in these epochs."),
    ] = TextRecipe.ramp,
    batch_size: Annotated[int, Option(help="Sentences in a step.")] = TextRecipe.batch_size,
    rate: Annotated[float, Option(help="AdamW's highest learning rate.")] = TextRecipe.rate,
    weight_decay: Annotated[float, Option(help="AdamW's weight decay.")] = TextRecipe.weight_decay,
    width: Annotated[int, Option(help="Of an embedding.")] = TextRecipe.width,
    max_words: Annotated[
        int, Option(help="The most words and signs in a sentence.")
    ] = TextRecipe.max_words,
    seed: Annotated[int, Option(help="Of the weights and of every draw.")] = TextRecipe.seed,
    text: Text = "text",
    label: Label = "label",
    encoding: Encoding = None,
) -> None:
    """Train a text classifier, normally or against word substitutions."""
    with exit_status("interrupted; run the same command again to resume"):
        recipe = TextRecipe(
            architecture.value,
            budget=budget,
            method=method.value,
            attack_weight=attack_weight,
            combine=combine.value,
            clean_weight=clean_weight,
            epochs=epochs,
            ramp=ramp,
            batch_size=batch_size,
            rate=rate,
            weight_decay=weight_decay,
            width=width,
            max_words=max_words,
            seed=seed,
        )
        from crosscheck.text.corpus import Corpus
        from crosscheck.text.training import run_train_text

        run_train_text(recipe, Corpus(data, synonyms, text, label, encoding), out)


def certify_text(
    run: Annotated[Path, Argument(metavar="FOLDER", help="The --out of train-text.")],
    data: Table,
    synonyms: Synonyms = None,
    budget: Budget = None,
    method: Annotated[Bound, Option(help="The tightest bound to try.")] = Bound.CROWN,
    most: Annotated[
        int,
        Option(
            "--enumerate",
            metavar="N",
            min=0,
            max=MAX_ENUMERATED,
            help="If bounds fail on a sentence with at most N variants, try each of them.",
        ),
    ] = 1000,
    text: Text = "text",
    label: Label = "label",
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Prove for each sentence that no substitution changes its class, or show one that does."""
    with exit_status():
        from crosscheck.text.certify import run_certify_text
        from crosscheck.text.corpus import Corpus
        from crosscheck.text.verdicts import Effort

        corpus = Corpus(data, synonyms, text, label, encoding)
        run_certify_text(run, corpus, budget, Effort(method.value, most), as_json)
