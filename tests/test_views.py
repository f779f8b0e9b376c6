"""Seeded random views and broadcasts of whole numbers, against einsum. Nothing here is unigemm's but the call."""

import numpy as np
import pytest

import unigemm

DTYPES = ["float64", "float32", "float16", "bfloat16", "int8", "float8_e4m3fn"]


class Library:
    """Makes arrays, and the same views of them, with NumPy and with the library under test."""

    def __init__(self, place, rng):
        self.name, self.place, self.rng = place.array_type.__module__.partition(".")[0], place, rng
        if self.name not in ("numpy", "cupy", "torch"):
            pytest.skip("these arrays have no views of their own")

    def copy(self, host):
        bits = host.view(f"i{host.itemsize}")
        if self.name == "torch":
            torch = self.place.torch
            return torch.tensor(bits, device="cuda" if self.place.gpu else "cpu").view(getattr(torch, host.dtype.name))
        return (self.place.cupy.asarray(bits) if self.name == "cupy" else bits.copy()).view(host.dtype)

    def home(self, array):
        return array.cpu().double().numpy() if self.name == "torch" else array.get() if self.name == "cupy" else array

    def view(self, shape, dtype):
        """A host array and its twin, each with the whole array that it is a view of."""
        rng, order = self.rng, self.rng.permutation(len(shape))
        steps = [rng.choice([1, 1, 1, 2, -1, -2] if self.place.negative_strides else [1, 1, 2]) for _ in shape]
        margins = rng.choice([0, 0, 1, 8], len(shape))
        stored = [shape[axis] * abs(steps[axis]) + margins[axis] for axis in order]
        whole = rng.integers(-2, 3, stored).astype(dtype)
        pair = whole, self.copy(whole)
        views = []
        for array in pair:
            back = np.argsort(order).tolist()
            array = array.permute(back) if hasattr(array, "permute") else array.transpose(back)
            array = array[tuple(slice(int(margin), None) for margin in margins)]
            views.append(array[tuple(slice(None, None, int(step)) for step in steps)])
        return views, pair


@pytest.mark.parametrize("seed", range(60))
def test_random_views(place, seed):
    rng = np.random.default_rng(seed)
    library = Library(place, rng)
    m, n, k = rng.choice([1, 2, 5, 16, 33], 3)
    batch = tuple(rng.integers(1, 4, rng.integers(0, 3)))

    def broadcast(axes):
        return tuple(size if rng.random() < 0.6 else 1 for size in axes)[rng.integers(0, len(axes) + 1) :]

    dtype = rng.choice(DTYPES)
    (a, our_a), _ = library.view((*broadcast(batch), m, k), dtype)
    (b, our_b), _ = library.view((*broadcast(batch), k, n), dtype if rng.random() < 0.8 else rng.choice(DTYPES))
    want = 2 * np.einsum("...ik,...kj->...ij", a.astype(int), b.astype(int))
    (c, our_c), _ = library.view(broadcast(want.shape) or (1,), "float32")
    (bias, our_bias), _ = library.view((n,), "float32")
    (out, our_out), (around, our_around) = library.view(want.shape, "float32")
    out[...] = np.maximum(want - 3 * c + bias, 0)
    unigemm.matmul(our_a, our_b, c=our_c, alpha=2, beta=-3, bias=our_bias, activation="relu", out=our_out)
    np.testing.assert_array_equal(library.home(our_around), around)
