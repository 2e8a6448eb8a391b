"""Released names, arguments and flags keep working. Additions are free."""

import json
from pathlib import Path

import pytest

from tests.released.interface import breaks, described, interface

RELEASES = sorted(Path(__file__).parent.glob("*/interface.json"))


def test_nothing_that_was_released_is_gone_or_changed():
    today, broken = interface(), []
    assert RELEASES
    for release in RELEASES:
        for name, released in json.loads(release.read_text(encoding="utf-8")).items():
            found = breaks(released, today[name]) if name in today else ["is gone"]
            broken += [f"{name} {how}" for how in found]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("today", "how"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, new=0, *, newer=0, c=2: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["lost the argument c"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["moved the argument b"]),
        (lambda a, *, b=1, c=2: 0, ["takes b as keyword, not as either"]),
        (lambda a, /, b=1, *, c=2: 0, ["takes a as positional, not as either"]),
        (lambda a, b=1, *, c=3: 0, ["changed the default of c"]),
        (lambda a, b, *, c=2: 0, ["changed the default of b"]),
        (lambda a, b=1, *, c=2, new: 0, ["requires the new argument new"]),
    ],
)
def test_what_counts_as_breaking_a_function(today, how):
    assert list(breaks(described(lambda a, b=1, *, c=2: 0), described(today))) == how


@pytest.mark.parametrize(
    ("released", "today", "how"),
    [
        ({"choices": ["A"]}, {"choices": ["B", "A"]}, []),
        ({"choices": ["A", "B"]}, {"choices": ["B"]}, ["lost 'A' from its choices"]),
        ({"values": 2}, {"values": 1}, ["changed its values from 2 to 1"]),
        ({"default": "1"}, {}, ["has no default any more"]),
        ({"requires": ["--eps"]}, {"requires": []}, []),
        ({"requires": []}, {"requires": ["--eps"]}, ["now requires --eps"]),
    ],
)
def test_what_counts_as_breaking_a_command(released, today, how):
    assert list(breaks(released, today)) == how
