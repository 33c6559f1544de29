"""Seeded random pipelines. They compute on integers, so every side must agree exactly."""

import operator
import random

import numpy as np

import residency as rs
from tests.helpers import add_one, along_columns, along_rows, negate_on_cpu, numbers


@rs.kernel(split=True, returns=lambda x: x)
def mix(x, y, factor):
    return x * factor - y


@rs.kernel(split=True)
def sum_and_difference(x, y):
    return x + y, x - y


@rs.kernel(split=True, where="gpu")
def triple_on_gpu(x):
    assert not isinstance(x, np.ndarray)
    return x * 3


@rs.kernel(split=0, whole="table")
def look_up(x, table):
    return table.ravel()[x % table.size]


@rs.kernel(split={0: 1, 1: 0})
def transpose(x):
    return x.T


@rs.kernel(split=0)
def row_sums(x):
    return x.sum(axis=1, keepdims=True)


@rs.kernel(split=False)
def flip(x):
    return x[::-1, ::-1]


@rs.kernel(where="cpu")
def sort_on_cpu(x):
    return np.sort(x, axis=0)


@rs.kernel(split=False)
def column_maxima(x):
    return x.max(axis=0)


MOVES = [
    lambda k, a, b, row: k(add_one)(a),
    lambda k, a, b, row: k(mix)(a, b, 3),
    lambda k, a, b, row: k(mix)(a, row, factor=2),
    lambda k, a, b, row: k(sum_and_difference)(a, b),
    lambda k, a, b, row: k(negate_on_cpu)(a),
    lambda k, a, b, row: k(triple_on_gpu)(a),
    lambda k, a, b, row: k(look_up)(a, b),
    lambda k, a, b, row: k(along_rows)(a),
    lambda k, a, b, row: k(along_columns)(a),
    lambda k, a, b, row: k(transpose)(k(transpose)(a) + 1),
    lambda k, a, b, row: a - k(row_sums)(b),
    lambda k, a, b, row: k(flip)(a),
    lambda k, a, b, row: k(sort_on_cpu)(a),
    lambda k, a, b, row: a * 2 + b,
    lambda k, a, b, row: np.maximum(a, row * 2 - 1),
    lambda k, a, b, row: operator.xor(a, b) - (a > b),
]
SURPRISE = [lambda k, a, b, row: a - k(column_maxima)(b)]


def random_dag(seed, *, most_moves=10, gpu_only=True, surprises=False):
    """A function for a pipeline, the same function for plain NumPy, and their arguments."""
    chance = random.Random(seed)
    shape = (chance.randint(2, 23), chance.randint(2, 23))
    shape = (shape[0], shape[0]) if chance.random() < 0.25 else shape
    inputs = [numbers(*shape, dtype=np.int64, seed=seed + n) for n in range(chance.randint(1, 3))]
    moves = MOVES + SURPRISE * 4 * surprises
    script = [chance.choice(moves) for _ in range(chance.randint(1, most_moves))]
    picks = [chance.random() for _ in range(2 * len(script) + 2)]
    extra_results = chance.randint(0, 2)

    def build(kernel_for):
        def dag(row, *arrays):
            values, pick = list(arrays), iter(picks)

            def any_value():  # Recent values are likelier, which gives deep graphs.
                return values[int(next(pick) ** 0.4 * len(values))]

            for move in script:
                made = move(kernel_for, any_value(), any_value(), row)
                values += made if isinstance(made, tuple) else [made]
            return [values[-1], *(any_value() for _ in range(extra_results))]

        return dag

    anywhere = rs.kernel(lambda x: x * 3, split=True)

    def portable(kernel):
        return anywhere if kernel is triple_on_gpu else kernel

    arguments = (numbers(shape[1], dtype=np.int64, seed=seed), *inputs)
    return build((lambda k: k) if gpu_only else portable), build(portable), arguments
