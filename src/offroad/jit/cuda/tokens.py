"""Preprocessed C++ as a list of words, which can be edited without moving any line."""

import re
from collections import defaultdict
from collections.abc import Iterator

_MARKER = re.compile(r'^(# \d+ ".*"[ \d]*\n)', re.MULTILINE)
_WORD = re.compile(
    r"""(?P<gap>\s+|^\#.*)
    |(?:u8|[uUL])?R"(?P<fence>[^(\s]*)\((?s:.*?)\)(?P=fence)"
    |"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'
    |\.?\d(?:[eEpP][+-]|[\w.'])*|\w+|->|::|&&|\|\||[=!<>]=|\S""",
    re.MULTILINE | re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = {
    *("return", "else", "do", "if", "while", "for", "switch", "case", "throw", "constexpr", "sizeof"),
    *("and", "or", "not", "xor"),
}
_NOT_IN_ANGLES = (";", "{", "}", "?", "=", "")


def parts_of(text: str) -> list[tuple[str, str, str]]:
    """Each line marker, with its file and the text that follows it."""
    first, *rest = _MARKER.split(text)
    markers = ['# 1 "<source>"\n', *rest[::2]]
    return [(m, m.split('"')[1], part) for m, part in zip(markers, [first, *rest[1::2]], strict=True)]


def is_programs(marker: str, ours: str) -> bool:
    """Whether its file is neither a system header nor in our folder."""
    return "3" not in marker.rpartition('"')[2] and not marker.split('"')[1].startswith(ours)


class Source:
    """System headers without device code stay as they are, in the gaps between words."""

    def __init__(self, text: str, ours: str = "\0") -> None:
        self.words: list[str] = []
        self.places: list[tuple[str, int]] = []
        self.own_files: set[str] = set()  # the program's
        self._gaps = [""]
        self._added: dict[int, str] = defaultdict(str)
        self._replaced: dict[int, str] = {}
        parts, read = parts_of(text), set()
        for marker, file, part in parts:
            if is_programs(marker, ours) and part.strip():
                self.own_files.add(file)
            elif "__device__" in part or "__global__" in part or "/ATen/cuda/" in file:
                read.add(file)
        for index, (marker, file, part) in enumerate(parts):
            self._gaps[-1] += marker if index else ""
            if file in self.own_files or file in read:
                self._read(part, file, int(marker.split()[1]))
            else:
                self._gaps[-1] += part
        self.partner = self._pair()

    def _read(self, text: str, file: str, line: int) -> None:
        for match in _WORD.finditer(re.sub(r"(?m)^[ \t]*#pragma (unroll|nv_).*", "", text)):
            if match["gap"]:
                self._gaps[-1] += match[0]
            else:
                self.words.append(match[0])
                self.places.append((file, line))
                self._gaps.append("")
            line += match[0].count("\n")

    def _pair(self) -> dict[int, int]:
        partner, opened = {}, []
        for i, word in enumerate(self.words):
            if word in _CLOSERS:
                opened.append(i)
            elif opened and word == _CLOSERS[self.words[opened[-1]]]:
                partner[i] = opened.pop()
                partner[partner[i]] = i
        return partner

    def __getitem__(self, i: int) -> str:
        return self.words[i] if 0 <= i < len(self.words) else ""

    def reads(self, i: int, *words: str) -> bool:
        return i >= 0 and tuple(self.words[i : i + len(words)]) == words

    def is_name(self, i: int) -> bool:
        return self[i].isidentifier() and self[i] not in _KEYWORDS

    def is_own(self, i: int) -> bool:
        return self.places[i][0] in self.own_files

    def where(self, i: int) -> str:
        return "{}:{}".format(*self.places[i])

    def after(self, i: int) -> int:
        """The next word at this depth of brackets."""
        return max(self.partner.get(i, i), i) + 1

    def walk(self, start: int, end: int | None = None) -> Iterator[int]:
        """The words at this depth, until `end` or the bracket that closes it."""
        while start < (len(self.words) if end is None else end) and self[start] not in (")", "]", "}"):
            yield start
            start = self.after(start)

    def closing_angle(self, i: int) -> int | None:
        depth = 0
        for j in self.walk(i):
            depth += (self[j] == "<") - (self[j] == ">")
            if not depth or self[j] in _NOT_IN_ANGLES:
                return None if depth else j
        return None

    def opening_angle(self, i: int) -> int | None:
        depth = 0
        while self[i] not in (*_NOT_IN_ANGLES, "(", "["):
            depth += (self[i] == ">") - (self[i] == "<")
            if not depth:
                return i if self.is_name(i - 1) else None
            i = min(self.partner.get(i, i), i) - 1
        return None

    def between_commas(self, start: int, end: int) -> list[range]:
        parts, skip_to = [], start
        for i in self.walk(start, end):
            if i >= skip_to and self[i] == "<" and self.is_name(i - 1):
                skip_to = self.closing_angle(i) or skip_to
            elif i >= skip_to and self[i] == ",":
                parts.append(range(start, i))
                start = i + 1
        return [*parts, range(start, end)]

    def start_of_operand(self, i: int) -> int:
        """Of the postfix expression, such as `a.b<c>(d)[e]`, whose last word is this."""
        while True:
            if self[i] in (")", "]", "}") and i in self.partner:
                i = self.partner[i]
                follows_call = self[i - 1] == ")" and (
                    self[i] == "[" or self.is_name(self.partner.get(i - 1, 0) - 1)
                )
                follows_template = self[i - 1] == ">" and self.opening_angle(i - 1) is not None
                if not (self.is_name(i - 1) or self[i - 1] == "]" or follows_call or follows_template):
                    return i
                i -= 1
            elif self[i] == ">" and (opening := self.opening_angle(i)) is not None:
                i = opening - 1
            else:
                i -= self[i - 1] == "template"
                if self[i - 1] == "::" and not self.is_name(i - 2) and self[i - 2] != ">":
                    return i - 1
                if self[i - 1] not in (".", "->", "::"):
                    return i
                i -= 2

    def spelling(self, words: range) -> str:
        return "".join(self[i] + " " * self[i + 1].isidentifier() * self[i].isidentifier() for i in words)

    def between(self, start: int, end: int) -> str:
        """These words as they were, with the gaps among them."""
        return "".join(self._gaps[i] * (i > start) + self[i] for i in range(start, end))

    def insert(self, i: int, text: str) -> None:
        """Before this word, and after what has been inserted there already."""
        self._added[i] += text

    def replace(self, i: int, text: str) -> None:
        self._replaced[i] = text

    def drop(self, start: int, end: int) -> None:
        self._replaced.update(dict.fromkeys(range(start, end), " "))

    def text(self) -> str:
        return "".join(
            gap + self._added.get(i, "") + self._replaced.get(i, self[i]) for i, gap in enumerate(self._gaps)
        )
