"""A study's CSV tables and figures."""

import csv
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
from torch import nn

import crosscheck
import fastdual
from tests.networks import linear

FIXTURES = Path(__file__).parents[2] / "released/study-csv-1"
FORMULA = '=HYPERLINK("x");@SUM(A1)\n-1'


def small_study():
    """The study whose tables are the fixtures of version 1."""
    first, second = linear([[1, -2], [1, 1]], [0.5, 0]), linear([[1, -1], [-2, 1]])
    model = nn.Sequential(first, nn.ReLU(), second, nn.Tanh(), linear([[1, 1], [-1, 2]]))
    region = fastdual.Ball(first.weight.new_zeros(1, 2), 1.0)
    policies = ["crown", "wong-kolter"]
    return crosscheck.study(model, region, eps=[0.5, 1], policies=policies, tighter="lp")


@pytest.fixture(scope="module")
def study():
    return small_study()


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def written(study, table, folder):
    study.to_csv(folder / "table.csv", table)
    return rows_of(folder / "table.csv")


def test_the_parts_in_one_table_add_up_to_the_gaps_in_the_other(study, tmp_path):
    totals = defaultdict(float)
    for row in written(study, "parts", tmp_path):
        totals[row["eps"], row["example"], row["objective"], row["policy"]] += float(row["part"])
    bounds = written(study, "bounds", tmp_path)
    assert len(bounds) == 8
    for row in bounds:
        place = row["eps"], row["example"], row["objective"]
        lower, lp, attack, gap = (float(row[key]) for key in ("lower", "lp", "attack", "gap"))
        assert gap == lp - lower == pytest.approx(totals[*place, row["policy"]], abs=1e-8)
        assert attack - lp == pytest.approx(totals[*place, ""], abs=1e-8)
    assert float(bounds[-1]["lower"]) == study.trials[1].policies["wong-kolter"].lower[0, 1]


@pytest.mark.parametrize("table", ["bounds", "parts"])
def test_the_tables_keep_the_columns_and_rows_of_version_1(table, study, tmp_path):
    # An attack may improve, and times vary. So may the parts, if the LP has several minimisers.
    free = {"attack", "seconds", "part"}
    stored = rows_of(FIXTURES / f"{table}.csv")
    for old, new in zip(stored, written(study, table, tmp_path), strict=True):
        for column in old.keys() - free - {"lower", "lp", "gap"}:
            assert new[column] == old[column]
        assert list(new)[: len(old)] == list(old)


def test_a_name_is_no_formula_in_a_spreadsheet(tmp_path):
    region = fastdual.Ball(linear([[0]]).weight.detach(), 1.0)
    result = crosscheck.study(nn.Sequential(linear([[-1]])), region, policies={FORMULA: 0.5})
    for table in ("bounds", "parts"):
        names = {row["policy"] for row in written(result, table, tmp_path)}
        assert "'=HYPERLINK(\"x\");'@SUM(A1)\\n-1" in names
    assert float(written(result, "bounds", tmp_path)[0]["lp"]) == -1


def test_each_figure_is_a_file(study, tmp_path):
    files = study.save_figures(tmp_path / "new/figures", "svg")
    names = ["gap_by_policy", "gap_against_eps", "gap_by_kind", "gap_by_layer", "optimal_alpha"]
    assert [file.stem for file in files] == names
    assert ElementTree.parse(files[2]).getroot().tag.endswith("svg")
    assert "tanh" in files[2].read_text(encoding="utf-8")


def test_a_wrong_table_format_or_path_is_refused_and_loses_nothing(study, tmp_path):
    kept = tmp_path / "kept.csv"
    kept.write_text("mine")
    with pytest.raises(ValueError, match="choose 'bounds' or 'parts'"):
        study.to_csv(kept, "layers")
    with pytest.raises(ValueError, match="choose pdf or svg"):
        study.save_figures(tmp_path / "figures", "jpg")
    with pytest.raises(ValueError, match="cannot write"):
        study.save_figures(kept)
    with pytest.raises(ValueError, match="cannot write"):
        study.to_csv(tmp_path / "absent/table.csv")
    assert (list(tmp_path.iterdir()), kept.read_text()) == ([kept], "mine")
