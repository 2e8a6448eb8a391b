"""How text becomes words, and which rows are refused."""

import re

import pytest

from crosscheck.data.sentences import Sentence, read_synonyms
from crosscheck.text.corpus import Corpus


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It’s GOOD,really!", ["it's", "good", ",", "really", "!"]),
        ("'good' well-made -- no", ["'", "good", "'", "well-made", "--", "no"]),
        ("cafe\u0301\u00a0अच्छी\nfilm", ["café", "अच्छी", "film"]),
        ("{a} |", ["{", "a", "}", "|"]),
    ],
)
def test_words(text, words):
    assert [place.word for place in Sentence.of(2, text, "1", {}).places] == words


def test_braces_override_the_list_and_a_counterexample_keeps_the_rest_of_the_text():
    synonyms = {"good": ["fine", "good", "fine"], "film": ["movie"]}
    sentence = Sentence.of(2, "Good,  {Good | NICE|ok} Film!", "1", synonyms)
    substitutes = [place.substitutes for place in sentence.places]
    assert substitutes == [("fine",), (), ("nice", "ok"), ("movie",), ()]
    assert sentence.rewritten({2: "ok", 3: "movie"}) == "Good,  ok movie!"
    assert sentence.rewritten({4: "too"}) == "good , good film too"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.csv", "Good, fine,\r\n\r\ngood,nice\r\n"),
        ("list.txt", "\ufeffgood\tfine\tnice"),
        ("list.JSON", '{"good": ["fine"], "good": ["Nice"]}'),
    ],
)
def test_the_forms_of_a_synonym_list(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_synonyms(tmp_path / name, None) == {"good": ["fine", "nice"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.csv", "good,fine\nbad,not good", "on line 2, 'not good' is not one word"),
        ("list.csv", "good fine nice", "on line 1, 'good fine nice' is not one word"),
        ("list.csv", "good,fine\n,poor", "on line 2, '' is not one word"),
        ("list.csv", "good\n", "holds no substitutes"),
        ("list.json", '{"good": "fine"}', "'good' has no list of words"),
        ("list.json", '[["good", ["fine"]]]', "is no JSON object"),
        pytest.param("list.json", "[" * 100_000, "is not JSON", id="deep"),
    ],
)
def test_a_bad_synonym_list(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=re.escape(f"{name}: {message}")):
        read_synonyms(tmp_path / name, None)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "holds no examples"),
        ("good,1\n,0", "on line 3, there is no text"),
        ("good,", "line 2 has no label"),
        ("good, really,1", "line 2 has 3 cell(s)"),
        ('"good,1', "line 2 is not CSV"),
        ("a b c d e,1", "line 2 has 5 words and signs, and the classifier takes 4"),
        ("{good|very good},1", "on line 2, 'very good' is not one word"),
        ("{good|},1", "on line 2, '' is not one word"),
        ("un{kind|fair},1", "on line 2, braces hold only a part of a word"),
        ("{good|fine film,1", "on line 2, '{good|fine film' has no closing brace"),
        pytest.param(
            "{" + "|".join(map(str, range(130))) + "},1", "on line 2, '0' has 129 subs", id="many"
        ),
    ],
)
def test_a_bad_row(tmp_path, rows, message):
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}")
    with pytest.raises(ValueError, match=re.escape(f"rows.csv: {message}")):
        Corpus(tmp_path / "rows.csv").read(4)
