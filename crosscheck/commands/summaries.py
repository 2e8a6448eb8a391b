"""The results of `certify` and `radius`, each as a JSON document and as a table."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any, get_args

from crosscheck.common.report import rounded_down, table
from crosscheck.decide.classifier import OPTIMIZING, TIMED, Decision, Verdict
from crosscheck.decide.radius import Radius

FORMAT_VERSION = 1
RADIUS_REMARKS = {
    "misclassified": "misclassified",
    "capped": "reached --max-eps",
    "undecided": "a solver failed",
}


def certify_document(method: str, decisions: Mapping[int, Decision]) -> dict[str, Any]:
    total, order = len(decisions), sorted(decisions)
    examples = {v: [i for i in order if decisions[i].verdict == v] for v in get_args(Verdict)}
    counts = {verdict.replace(" ", "_"): len(own) for verdict, own in examples.items()}
    broken = counts["misclassified"] + counts["attacked"]
    return {
        "format": "dualcheck-certify",
        "version": FORMAT_VERSION,
        "method": method,
        "examples": total,
        **counts,
        "clean_error": counts["misclassified"] / total,
        "attack_error": broken / total if method in OPTIMIZING else None,
        "certified_error": (total - counts["certified"]) / total,
        "stages": [
            {"stage": stage, "verdict": verdict, "examples": count}
            for verdict, own in examples.items()
            for stage, count in Counter(decisions[i].stage for i in own).most_common()
        ],
        "certified_examples": examples["certified"],
        "undecided_examples": examples["undecided"],
    }


def certify_tables(document: Mapping[str, Any]) -> str:
    total, wrong = document["examples"], document["misclassified"]
    counts = {"certified": document["certified"], "misclassified (clean error)": wrong}
    if document["attack_error"] is not None:
        counts["misclassified or attacked (attack error)"] = wrong + document["attacked"]
    counts["not certified (certified error)"] = total - document["certified"]
    if document["undecided"]:
        cause = "out of time, or a tie" if document["method"] in TIMED else "a solver failed"
        counts[f"  of which undecided ({cause})"] = document["undecided"]
    errors = [[label, str(count), f"{count / total:.2%}"] for label, count in counts.items()]
    stages = [
        [row["stage"], row["verdict"], str(row["examples"]), f"{row['examples'] / total:.2%}"]
        for row in document["stages"]
    ]
    return "\n\n".join(
        [
            table([document["method"], "examples", "share"], errors),
            table(["stage", "verdict", "examples", "share"], stages),
        ]
    )


def radius_document(
    method: str, tolerance: float, max_eps: float, radii: Mapping[int, Radius]
) -> dict[str, Any]:
    order = sorted(radii)
    return {
        "format": "dualcheck-radius",
        "version": FORMAT_VERSION,
        "method": method,
        "tolerance": tolerance,
        "max_eps": max_eps,
        "examples": order,
        "radii": [radii[i].eps for i in order],
        "mean": fmean(radius.eps for radius in radii.values()),
        **{f"{k}_examples": [i for i in order if getattr(radii[i], k)] for k in RADIUS_REMARKS},
    }


def radius_table(document: Mapping[str, Any]) -> str:
    texts = RADIUS_REMARKS | ({"undecided": "out of time"} if document["method"] in TIMED else {})
    remarks = {i: text for key, text in texts.items() for i in document[f"{key}_examples"]}
    rows = [
        [str(example), rounded_down(eps), remarks.get(example, "")]
        for example, eps in zip(document["examples"], document["radii"], strict=True)
    ]
    rows.append(["mean", rounded_down(document["mean"]), ""])
    text = table(["example", f"{document['method']} radius", ""], rows)
    return "\n".join(line.rstrip() for line in text.splitlines())
