"""Hadamard matrices. Those whose order is no power of two are the ones that upstream's kernels hold."""

import functools

Matrix = list[list[int]]

_PAIR = [[1, 1], [1, -1]]
# By order: the first rows of Williamson's four circulant matrices.
_WILLIAMSON = {20: "+---- +---- ++--+ +-++-", 28: "+------ ++----+ +-+--+- +--++--"}
# Where they lie, numbered from 1, and with which sign.
_QUATERNION = [[1, 2, 3, 4], [-2, 1, -4, 3], [-3, 4, 1, -2], [-4, -3, 2, 1]]


def _kron(outer: Matrix, inner: Matrix) -> Matrix:
    return [[a * b for a in left for b in right] for left in outer for right in inner]


def _circulant(row: list[int]) -> Matrix:
    return [[row[column - shift] for column in range(len(row))] for shift in range(len(row))]


def _residues(prime: int) -> list[int]:
    """The quadratic character of each number below the prime."""
    squares = {n * n % prime for n in range(prime)}
    return [0, *(1 if n in squares else -1 for n in range(1, prime))]


def _paley_12() -> Matrix:
    """Paley's second construction."""
    conference = [[0, *[1] * 5], *([1, *row] for row in _circulant(_residues(5)))]
    blocks = {1: _PAIR, -1: [[-1, -1], [-1, 1]], 0: [[1, -1], [-1, -1]]}
    return [[x for entry in row for x in blocks[entry][half]] for row in conference for half in range(2)]


def _paley_20() -> Matrix:
    """Paley's first construction."""
    return [[1, *[-1] * 19], *([1, *row] for row in _circulant([-x or 1 for x in _residues(19)]))]


def _williamson(order: int) -> Matrix:
    parts = [_circulant([1 if sign == "+" else -1 for sign in row]) for row in _WILLIAMSON[order].split()]
    return [
        [x if part > 0 else -x for part in band for x in parts[abs(part) - 1][row]]
        for band in _QUATERNION
        for row in range(order // 4)
    ]


@functools.cache
def matrix(order: int) -> Matrix:
    if order in _WILLIAMSON:
        return _williamson(order)
    if order == 12:
        return _paley_12()
    if order == 1:
        return [[1]]
    return _kron(_PAIR, _paley_20() if order == 40 else matrix(order // 2))
