"""The VNN-LIB reader: what a query means, and what is refused."""

import gzip
import itertools
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest

from crosscheck.vnnlib import parse_query, read_query, reader, syntax

FLAT = """(declare-const X_0 Real)(declare-const X_1 Real)
(declare-const Y_0 Real) (declare-const Y_1 Real)
(assert (>= X_0 0)) (assert (<= X_0 1)) (assert (>= X_1 0)) (assert (<= X_1 1))
"""
TENSORS = """(vnnlib-version <2.0>)
(declare-network clf
  (declare-input  pix   real [1,2])
  (declare-output score real [1,3]))
(assert (and (>= pix[0,0] -0.1) (<= pix[0,0] 0.1)))
(assert (and (>= pix[0,1] 0.4) (<= pix[0,1] 0.6)))
(assert (or (>= score[0,1] score[0,0]) (>= score[0,2] score[0,0])))
"""


def meaning(query):
    return [
        (region.outer.tolist(), region.rows.tolist(), region.offsets.tolist(), region.cases)
        for region in query.regions
    ]


def test_version_2_and_the_rounding_of_its_box():
    query = parse_query(TENSORS)
    (region,) = query.regions
    ((name, (pix,), _, (score,), *_),) = query.networks
    assert (name, pix.shape, score.name) == ("clf", (1, 2), "score")
    assert (region.rows.tolist(), region.cases) == ([[1, -1, 0], [1, 0, -1]], ((0,), (1,)))
    for position, (low, high) in enumerate([("-0.1", "0.1"), ("0.4", "0.6")]):
        outer, inner = region.outer[:, position].tolist(), region.inner[:, position].tolist()
        assert outer[0] < Fraction(low) < inner[0] < inner[1] < Fraction(high) < outer[1]
        assert outer == pytest.approx(inner, rel=1e-15)


def test_it_agrees_with_the_standards_own_parser(tmp_path):
    vnnlib, compat = map(pytest.importorskip, ("vnnlib", "vnnlib.compat"))
    # Its helper takes a box inside an `and` for several boxes.
    text = TENSORS.replace("(and ", "").replace(") (<= pix", "))(assert (<= pix")
    (tmp_path / "q.vnnlib").write_text(text.replace("0.1)))", "0.1))").replace("0.6)))", "0.6))"))
    (case,) = compat.transform(vnnlib.parse_query_file(str(tmp_path / "q.vnnlib")))
    (region,) = parse_query(TENSORS).regions
    assert np.array(case.input_box) == pytest.approx(region.outer.T)
    theirs = sorted((p.coeff_matrix, p.rhs) for p in case.output_constraints)
    assert theirs == sorted(([row], [0]) for row in region.rows.tolist())


def random_condition(rng, depth):
    """As text, and as Python."""
    if depth and rng.random() < 0.8:
        joint = rng.choice(["and", "or"])
        texts, codes = zip(*(random_condition(rng, depth - 1) for _ in range(2)), strict=True)
        return f"({joint}{''.join(texts)})", f"({f' {joint} '.join(codes)})"
    relation, number = (
        rng.choice(["<", "<=", ">", ">=", "==", "!="]),
        rng.choice(["0", "5e-1", "1.", "X_0", "Y_1"]),
    )
    text, code = rng.choice(
        [
            *((name, name) for name in ("X_0", "X_1", "Y_0")),
            ("(- 1 (* X_0 2))", "1 - X_0 * 2"),
            ("(+ (- Y_0) (* 2 (- Y_1 .25 0.25) 1) Y_0 Y_0)", "Y_0 + 2 * (Y_1 - .5)"),
            ("(- Y_1 Y_1)", "0"),
            ("(+ X_0 (* -2 X_1))", "X_0 - 2 * X_1"),
            ("(- X_1 Y_0)", "X_1 - Y_0"),
            ("(- X_1 X_0)", "X_1 - X_0"),
        ]
    )
    return f"({relation} {text} {number})", f"{code} {relation} {number}"


def test_random_formulas_keep_their_truth_table():
    rng, seen = random.Random(0), set()
    for _ in range(40):
        (first, one), (second, other) = random_condition(rng, 3), random_condition(rng, 1)
        query = parse_query(f"{FLAT}(assert {first})(assert {second})")
        for point in rng.sample([*itertools.product([0.0, 0.25, 0.5, 1.0], repeat=4)], 30):
            values = dict(zip(["X_0", "X_1", "Y_0", "Y_1"], point, strict=True))
            truth, x, y = eval(f"{one} and {other}", values), point[:2], point[2:]
            regions = query.regions
            if query.sources.tolist() == [0, 0]:
                regions, x = regions if x[0] == x[1] else (), x[:1]
            y = [*y, *(x[position] for position in query.mixed)]
            assert any(r.contains(x) and r.is_bad(y) for r in regions) == truth
            assert not truth or any(
                (r.outer[0] <= x).all()
                and (x <= r.outer[1]).all()
                and any((r.rows @ y + r.offsets)[list(case)].max() <= 0 for case in r.cases)
                for r in regions
            )
            seen.add(truth)
    assert seen == {True, False}


def test_two_disjunctions_intersect_and_a_tiny_coefficient_stays():
    text = "(assert (or (<= X_0 0.25) (>= X_0 0.5)))(assert (or (<= (* 1e-10 Y_0) 1) (< Y_1 0)))"
    assert meaning(parse_query(FLAT + text)) == [
        (box, [[1e-10, 0], [0, 1]], [-1, 0], ((0,), (1,)))
        for box in ([[0, 0], [0.25, 1]], [[0.5, 0], [1, 1]])
    ]


@pytest.mark.parametrize("text", [FLAT + "(assert (<= Y_0 Y_1))", TENSORS])
def test_the_way_a_file_is_saved_changes_nothing(text, tmp_path):
    commented = "; résumé (\n" + text.replace("\n", " ; ) (assert\n")
    contents = {
        "bom.vnnlib": text.encode("utf-8-sig"),
        "crlf.vnnlib": commented.replace("\n", "\r\n").encode(),
        "cr.vnnlib": commented.replace("\n", "\r").encode(),
        "spaced.vnnlib": text.replace("[", " [ ").replace(",", ", ").replace("(", "(\t").encode(),
        "broken.vnnlib": re.sub(r"([][,])", "\r\n\\1 ; ] (\n\f", text).encode(),
        "packed.vnnlib.gz": gzip.compress(commented.encode("utf-8-sig")),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        assert meaning(read_query(tmp_path / name)) == meaning(parse_query(text)), name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(assert (<= (* X_0 Y_1) 1))", "'\\*' of two variables"),
        ("(assert (or (<= Y_0 1) (and (<= X_0 1) (<= Y_0 Y_3))))", "'Y_3' is neither"),
        ("(assert (<= Y_0 1) (<= Y_1 1))", "takes one condition"),
        ("(assert (<= (* Y_0 Y_1) 1))", "'\\*' of two variables"),
        ("(assert (<= (/ Y_0 2) 1))", "'/' is not supported"),
        ("(assert (not (<= Y_0 1)))", "'not' is not supported"),
        ("(assert (<= Y_2 1))", "'Y_2' is neither"),
        ("(assert (<= Y_0 nan))", "'nan' is neither"),
        ("(assert (<= Y_0 0,5))", "'0,5' is neither"),
        ("(assert (<= Y_0 1 2))", "takes two terms"),
        ("(assert (<= Y_0 1)", "never closed"),
        ("(check-sat)", "'check-sat' is not supported"),
        ("(declare-const Z Real)", "declare-const X_i"),
        ("(declare-const X_1 Real)", "declared twice"),
        ("(assert (<= Y_0 1e999999999))", "range of float64"),
        ("(assert (<= (* 1e-399 Y_0) 1))", "coefficient is outside"),
        ("(assert (<= X_0 1e399))", "beyond 1e300"),
        (f"(assert (<= Y_0 (* {'1e400 ' * 9})))", "4096 bits"),
        (f"(assert (<= Y_0 {'1' * 5000}))", "1000 characters"),
        ("(assert " + "(and " * 100_000, "nested more than 64"),
        ("(assert (!= Y_0 1))" * 17, "100,000 disjuncts"),
        (f"(assert (and {'(!= Y_0 1)' * 500}))", "100,000 disjuncts"),
        ("(assert (!= Y_0 1))" * 13 + "(assert (< Y_0 1))" * 9000, "67,108,864 numbers"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_name_the_cause_and_the_line(line, message):
    with pytest.raises(ValueError, match=f"line 4: .*{message}"):
        parse_query(FLAT + line)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pix   real", "pix float32", "line 3: .*'float32'.*--as-real"),
        ("(declare-output", "(declare-hidden", "line 4: write .*NODE OUTPUT"),
        ("(declare-output", "(declare-input", "line 2: .*needs an input and an output"),
        ("(assert (or", "(declare-network clf)(assert (or", "line 7: 'clf' is declared twice"),
        ("score real", "pix real", "line 4: 'pix' is declared twice"),
        ("network clf", "network clf (equal-to clf)", "line 2: .*an earlier network"),
        ("[1,2])", "[1,2] initialized)", "line 3: 'initialized' is not supported"),
        (
            "(assert (or",
            "(declare-network b (isomorphic-to clf) (declare-input u real [2]) "
            "(declare-output v real [1,3]))(assert (or",
            "line 7: 'b' must declare the same inputs and outputs as 'clf'",
        ),
        ("score[0,2]", "score[0,3]", "line 7: .*outside the shape"),
        ("score[0,2]", "score[0\n2]", "line 7: .*malformed index"),
        ("score[0,2] score", "score[0,\n\n2] typo", "line 9: 'typo"),
        ("(<= pix[0,1] 0.6)", "", r"line 3: pix\[0,1\] has no upper bound"),
        ("[1,2]", "[99999,99999]", "line 3: .*elements"),
        ("[1,2]", f"[{'1,' * 70}2]", "line 3: .*32 axes"),
        # Found by atheris: a damaged word was echoed whole.
        pytest.param("pix   real", "pix rea" + "\0" * 99, r"line 3: .{,200}…' is not", id="nul"),
        ("<2.0>", "<3.0>", "line 1: .*version"),
    ],
)
def test_refusals_of_version_2(old, new, message):
    with pytest.raises(ValueError, match=message):
        parse_query(TENSORS.replace(old, new))


@pytest.mark.parametrize("stretch", [0, 70, 1 << 20])
def test_bounds_are_exact_whether_they_are_read_in_bulk_or_word_by_word(stretch, monkeypatch):
    monkeypatch.setattr(syntax, "STRETCH", stretch)
    near = ["0.1", "1e-1", "0.10000000000000000001", "0.1000000000000000055", "0.5", "-0.0", "0"]
    near += ["0.5" + "0" * 30 + "1", "0.1000000000000000055511151231257827021181583404541015625"]
    for low, high, strict in itertools.product(near, near, [False, True]):
        text = f"(assert (or (and (>= X_0 {low}) ({'<' if strict else '<='} X_0 {high}))))"
        regions = parse_query(FLAT + text).regions
        low, high = Fraction(low), Fraction(high)
        assert len(regions) == (low < high if strict else low <= high)
        for region in regions:
            lower, upper = region.outer[:, 0].tolist()
            assert lower <= low < math.nextafter(lower, 1)
            assert math.nextafter(upper, -1) < high <= upper
    wrong = FLAT + "(assert (<= X_0 1))\n" * 5 + "(assert (and (<= X_0 1)\n(<= X_2 1)))"
    with pytest.raises(ValueError, match="line 10: 'X_2' is neither"):
        parse_query(wrong)


def test_plain_text_is_not_read_word_by_word(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_WORDS", 30)
    boxes = "".join(f"(and (>= pix[0, 0] {k}e-4) (<= score[0,0] score[0,1]))\n" for k in range(99))
    assert len(parse_query(f"{TENSORS}(assert (or {boxes}))").regions) == 99
    with pytest.raises(ValueError, match="more than 30 words"):
        parse_query(TENSORS + "(assert (<= (- pix[0,0]) 1))" * 9)


def test_equal_inputs_are_one_and_constraints_supply_missing_bounds():
    declared = "".join(f"(declare-const X_{i} Real)" for i in (2, 3, 4))
    equal = "(assert (== X_3 X_0))(assert (<= (- X_4 X_3) 0))(assert (>= X_4 X_0))"
    near = "(assert (<= (- X_2 X_4) 0.25))(assert (<= (- X_4 (* 2 X_2)) 1))"
    query = parse_query(FLAT + declared + equal + near)
    assert query.sources.tolist() == [0, 1, 2, 0, 0]
    assert query.regions[0].outer.tolist() == [[0, 0, -0.5], [1, 1, 1.25]]
    either = parse_query(FLAT + "(assert (or (== X_0 X_1) (<= Y_0 0)))")
    assert either.sources.tolist() == [0, 1]
    assert [len(region.constraints) for region in either.regions] == [2, 0]


def test_files_that_are_no_query(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BYTES", 1 << 20)
    for name, content, message in [
        ("empty.vnnlib", b"", "X_0 is not declared"),
        ("wide.vnnlib", FLAT.encode("utf-16"), "not UTF-8"),
        ("cut.vnnlib.gz", gzip.compress(FLAT.encode())[:-9], "cut short"),
        ("large.vnnlib.gz", gzip.compress(b" " * (2 << 20)), "more than 1 MiB"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            read_query(tmp_path / name)


def test_acas_xu_property_6(data):
    regions = read_query(data / "vnncomp2021/acasxu/prop_6.vnnlib").regions
    assert [len(region.cases) for region in regions] == [4, 4]
    assert [region.outer[0, 1] for region in regions] == pytest.approx([0.11140846, -0.499999896])
