"""From the text of a query to nested lists of words, each with its line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_DEPTH = 64
MAX_WORD = 1000

_LINE_END = re.compile(r";[^\r\n]*(?:\r\n?|\n|\Z)|\r\n?")  # with any comment before it
# A line end, a parenthesis, an index or a word. An index may hold any white space, or follow it.
_TOKEN = re.compile(r"[\n()]|\[[^\[\]()]*\]|[^\s\[\]()]+|\S")


class QueryError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Word(NamedTuple):
    line: int
    text: str


class Form(NamedTuple):
    """(head items…)"""

    line: int
    head: str
    items: list["Word | Form"]


def shown(item: Word | Form) -> str:
    text = item.text if isinstance(item, Word) else item.head
    return repr(text if len(text) <= 40 else text[:40] + "…")


def commands(text: str) -> Iterator[Form]:
    """The outermost forms, one at a time."""
    stack: list[tuple[int, list[Word | Form]]] = []
    line = 1
    for match in _TOKEN.finditer(_LINE_END.sub("\n", text)):
        token = match[0]
        if token == "\n":
            line += 1
        elif token == "(":
            stack.append((line, []))
            if len(stack) > MAX_DEPTH:
                raise QueryError(line, f"is nested more than {MAX_DEPTH} deep; flatten it")
        elif not stack:
            word = shown(Word(line, token))
            raise QueryError(line, f"{word} is outside any command; remove it, or add a ';'")
        elif token == ")":
            form = _form(*stack.pop())
            if stack:
                stack[-1][1].append(form)
            else:
                yield form
        else:
            _add_word(stack[-1][1], Word(line, " ".join(token.split())))
            line += token.count("\n")
    if stack:
        raise QueryError(stack[0][0], "this '(' is never closed; the file may be cut short")


def _add_word(items: list[Word | Form], word: Word) -> None:
    if word.text[0] == "[" and items and isinstance(items[-1], Word):
        # An index belongs to the name before it.
        word = Word(items[-1].line, items[-1].text + word.text)
        items.pop()
    if len(word.text) > MAX_WORD:
        raise QueryError(word.line, f"{shown(word)} has more than {MAX_WORD} characters")
    items.append(word)


def _form(line: int, items: list[Word | Form]) -> Form:
    if not items or not isinstance(items[0], Word):
        raise QueryError(line, "a '(' must be followed by a command or an operator")
    return Form(line, items[0].text, items[1:])
