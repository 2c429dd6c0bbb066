"""Seeded choices of shapes and values, for the tables of operators."""

import numpy as np


class Draws:
    def __init__(self, seed, dtype):
        self.random, self.dtype, self.inputs = np.random.default_rng(seed), dtype, {}
        self.integer_dtype = self.pick("int32", "int64")

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, least, most):
        return int(self.random.integers(least, most, endpoint=True))

    def shape(self, least_rank=1, most_rank=5):
        rank = self.between(least_rank, most_rank)
        return tuple(self.pick(1, 2, 3, 5, *(8, 33) * (rank < 4)) for _ in range(rank))

    def axis(self, shape):
        return self.between(-len(shape), len(shape) - 1)

    def broadcasting(self):
        full = self.shape(least_rank=0)
        left, right = (tuple(self.pick(1, size, size, size) for size in full) for _ in "lr")
        return left, right[self.between(0, len(full)) :]

    def floats(self, shape):
        return np.asarray(self.random.normal(size=shape), self.dtype)

    def kernel(self, shape):
        """Weights that keep a layer's outputs the size of its inputs."""
        return self.floats(shape) / float(np.prod(shape[1:])) ** 0.5

    def coarse(self, shape):
        return np.asarray(self.random.integers(-12, 12, shape) / 4, self.dtype)

    def integers(self, shape):
        """Past what float16 holds exactly."""
        return np.asarray(self.random.integers(-9999, 9999, shape), self.integer_dtype)

    def truths(self, shape):
        return np.asarray(self.random.random(shape) < 0.5)

    def constant(self, operand, integer_dtype):
        """Python's numbers take the types that the format expects."""
        if isinstance(operand, np.ndarray | np.generic):
            return np.asarray(operand)
        is_float = np.size(operand) and np.asarray(operand).dtype.kind == "f"
        return np.asarray(operand, self.dtype if is_float else integer_dtype)

    def x(self, shape):
        return self.input(self.floats(shape))
