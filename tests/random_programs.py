"""Seeded random NumPy programs, with views, assignments and graph breaks.

Each is grown as source, a statement at a time, while NumPy runs it. Its numbers stay small and
whole, so that every order of summing gives the same bits.
"""

import random
import warnings

import numpy as np

DTYPES = ["i2", "i4", "i8", "u1", "f4", "f8"]


def random_program(seed, statements=14):
    """The source of a function `program(a, b)`, and its arguments."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.randint(3, 9) for _ in range(rng.randint(1, 3))]
    arguments = [data.integers(0, 7, shape).astype(rng.choice(DTYPES)) for _ in range(2)]
    lines, names = [], ["a", "b"]
    while len(lines) < statements:
        scope = _after(lines, arguments)
        line = _Grower(rng, scope, names).statement(new := f"v{len(lines)}")
        try:
            found = _after([*lines, line], arguments)
        except Exception:
            continue
        values = [found[name] for name in (*names, new) if name in found]
        if all(
            0 < np.size(x) < 3000 and np.ndim(x) < 5 and np.max(abs(x * 1.0)) < 2000 for x in values
        ):
            lines.append(line)
            names += [new] * (new in found)
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(names)}"])
    return f"def program(a, b):\n{body}", arguments


def _after(lines, arguments):
    scope = {"np": np, "a": arguments[0].copy(), "b": arguments[1].copy()}
    with warnings.catch_warnings(action="error"):
        exec("\n".join(lines), scope)
    return scope


class _Grower:
    def __init__(self, rng, scope, names):
        self.rng, self.x = rng, rng.choice(names[-5:] if rng.random() < 0.7 else names)
        self.shape = np.shape(scope[self.x])
        alike = [name for name in names if np.shape(scope[name]) == self.shape]
        self.y, self.z = rng.choice(alike), rng.choice(names)
        self.axis = rng.randrange(max(len(self.shape), 1))
        self.length = self.shape[self.axis] if self.shape else 1

    def index(self):
        def item(n):
            start, stop = sorted(self.rng.sample(range(n + 1), 2))
            options = [":", ":", f"{start}:{stop}", f"{start}::2", "::-1", f"{stop}:{start}:-2"]
            return self.rng.choice([*options, str(start - n), "1:-1", "None, :"])

        return ", ".join(map(item, self.shape[: self.rng.randint(1, 3)])) or "..."

    def statement(self, new):
        rng, x, y, z, axis, n = self.rng, self.x, self.y, self.z, self.axis, self.length
        lead, index, small = ":, " * axis, self.index(), rng.randint(1, 3)
        picks = [rng.randrange(-n, n) for _ in range(rng.randint(1, 6))]
        mode = rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"])
        views = f"""
            {x}[{index}]; {x}[{index}]; {x}.T; {x}.reshape(-1); {x}.ravel(); np.flip({x}, {axis})
            {x}.reshape({rng.choice(["-1, 2", "3, -1", "2, -1, 2"])}); np.moveaxis({x}, {axis}, 0)
            np.broadcast_to({x}, (2, *{x}.shape)); np.expand_dims({x}, {axis}); np.squeeze({x})
            np.lib.stride_tricks.sliding_window_view({x}, {small}, {axis})
        """
        values = f"""
            {x} + {y}; {x} * {z} % 7; np.where({x} > {y}, {x}, {small}); np.maximum({x}, {z})
            {x}.astype("{rng.choice(DTYPES[:3] + DTYPES[4:])}"); {x}.copy(); {x}.sum({axis})
            {x}.max({axis}, keepdims=True); {x}.argmin({axis}); np.count_nonzero({x})
            np.concatenate([{x}, {y}], {axis}); np.stack([{x}, {y}], {axis}); np.tile({x}, {small})
            np.pad({x}, ({small}, 1), "{mode}"); np.roll({x}, {rng.randint(-4, 4)}, {axis})
            np.repeat({x}, {small}, {axis}); np.diff({x}, axis={axis}); np.cumsum({x}, {axis})
            np.sort({x}, {axis}); np.median({x}, {axis}); {x}[{lead}{picks}]; {x}[{y} > {small}]
            np.take({x}, {z}.astype(int) % {n}, {axis}); np.nonzero({x} > {small})[-1]
            np.tensordot({x} % 3, {y} % 3, ({axis}, {axis})); np.einsum("...i,...i", {x} % 3, {y})
            np.bincount(abs({x}).astype(int).ravel() % 9); np.zeros({self.shape}); np.triu({x})
            np.arange({n}) + {x}; np.full_like({x}, {small}); np.convolve({x}, [1, 2, 1], "same")
            np.unique({x}); {x} + 1 if {y}.max() > 5 else -{x}; {x} * int({z}.sum() % 3)
        """
        writes = f"""
            {x}[{index}] = {small}; {x}[{index}] = {y}[{index}]; {x}[{index}] += {small}
            {x}[{lead}1:] = {y}[{lead}:-1]; {x} += {y}; {x} //= 2; {x}[...] = {z}
            {x}[{y} > {small}] = 0; {x}[{lead}{picks}] = {small}; np.subtract(3, {y}, {x})
            {x}[{index}] = {z}; np.asarray({x})[{index}] = {small}; {x}.sort({axis})
        """
        kind = rng.choices([views, values, writes], [3, 4, 4])[0]
        chosen = rng.choice([x.strip() for x in kind.replace("\n", ";").split(";") if x.strip()])
        return chosen if kind is writes else f"{new} = {chosen}"
