"""From the text of a query to nested lists of words, each with its line.

Nearly all of a large file is declarations and plain comparisons, such as (<= X_0 0.5). These are
passed on in stretches of text, to be read in bulk.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_DEPTH = 64
MAX_WORD = 1000
MAX_WORDS = 1 << 23  # outside plain stretches
STRETCH = 1 << 20  # the most characters that are read in bulk at a time

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# A parenthesis, an index, a string or a word. An index may hold any white space, or follow it.
_TOKEN = re.compile(rf"[()]|\[[^\[\]()]*\]|{_STRING}|[^\s\[\]()]+|\S")

# A plain number is within every limit on numbers, so only a name can be wrong in a stretch.
_NUMBER = r"-?+[0-9]{1,99}+(?:\.[0-9]{0,99}+)?+(?:[eE][-+]?+[0-9]{1,2}+)?+"
_NAME = r"[A-Za-z]\w*+(?:\[[0-9]++(?:, ?+[0-9]++)*+\])?+"
_COMPARISON = rf"\([<>=]=?+ ++{_NAME} ++(?:{_NUMBER}|{_NAME}) *+\)"
_CONDITION = rf"(?:{_COMPARISON}|\(and(?:\s*+{_COMPARISON})++\s*+\))"
_CONDITIONS = re.compile(rf"(?:\s*+{_CONDITION})++", re.ASCII)
_COMMANDS = re.compile(
    rf"(?:\s*+\(assert\s*+{_CONDITION}\s*+\))++"
    r"|(?:\s*+\(declare-const ++[XY]_(?:0|[1-9][0-9]{0,8}+) ++Real\))++",
    re.ASCII,
)


class QueryError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Word(NamedTuple):
    line: int
    text: str


class Stretch(NamedTuple):
    """Forms side by side: declarations, or plain comparisons, `and`s and assertions of them."""

    line: int
    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    def forms(self) -> Iterator["Form | Stretch"]:
        """The same word by word, which finds the line of a mistake."""
        return _forms(self.text, self.line, in_bulk=False)


class Form(NamedTuple):
    """(head items…)"""

    line: int
    head: str
    items: list["Item"]


Item = Word | Form | Stretch


def shown(item: Item) -> str:
    text = item.head if isinstance(item, Form) else item.text
    return repr(text if len(text) <= 40 else text[:40] + "…")


def commands(text: str) -> Iterator[Form | Stretch]:
    """The outermost forms, one at a time."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "declare-hidden" in text:  # The name of a node may hold a semicolon.
        return _forms(re.sub(f"({_STRING})|;.*", r"\1", text), 1, in_bulk=True)
    return _forms(re.sub(";.*", "", text), 1, in_bulk=True)


def _forms(text: str, line: int, in_bulk: bool) -> Iterator[Form | Stretch]:
    stack: list[tuple[int, list[Item]]] = []
    start = end = words = 0
    while match := _TOKEN.search(text, end):
        line += text.count("\n", start, match.start())
        token, (start, end) = match[0], match.span()
        finished: Form | Stretch
        if token == "(":
            pattern = _stretch_within(stack) if in_bulk else None
            if not (pattern and (match := pattern.match(text, start, start + STRETCH))):
                stack.append((line, []))
                if len(stack) > MAX_DEPTH:
                    raise QueryError(line, f"is nested more than {MAX_DEPTH} deep; flatten it")
                continue
            end = match.end()
            finished = Stretch(line, text, start, end)
        elif not stack:
            word = shown(Word(line, token))
            raise QueryError(line, f"{word} is outside any command; remove it, or add a ';'")
        elif token == ")":
            finished = _form(*stack.pop())
        else:
            _add_word(stack[-1][1], line, token)
            words += 1
            if words > MAX_WORDS:
                problem = f"more than {MAX_WORDS:,} words outside plain comparisons"
                raise QueryError(line, f"the query has {problem}; split it")
            continue
        if stack:
            stack[-1][1].append(finished)
        else:
            yield finished
    if stack:
        raise QueryError(stack[0][0], "this '(' is never closed; the file may be cut short")


def _stretch_within(stack: list[tuple[int, list[Item]]]) -> re.Pattern[str] | None:
    if not stack:
        return _COMMANDS
    match stack[-1][1]:
        case [Word(_, "and" | "or"), *_] if len(stack) + 2 <= MAX_DEPTH:
            return _CONDITIONS
    return None


def _add_word(items: list[Item], line: int, token: str) -> None:
    if token[0] == "[":
        token = " ".join(token.split())
        if items and isinstance(name := items[-1], Word):
            # An index belongs to the name before it.
            line, token = name.line, name.text + token
            items.pop()
    word = Word(line, token)
    if len(token) > MAX_WORD:
        raise QueryError(line, f"{shown(word)} has more than {MAX_WORD} characters")
    items.append(word)


def _form(line: int, items: list[Item]) -> Form:
    if not items or not isinstance(items[0], Word):
        raise QueryError(line, "a '(' must be followed by a command or an operator")
    return Form(line, items[0].text, items[1:])
