"""A backend that is right except where the environment variable FAULT says, for tests of the conformance matrix."""

import ctypes
import itertools
import os
import pathlib
import time

import numpy as np

import unigemm
from unigemm.host_memory import host_view
from unigemm.spec import A, C, D
from unigemm_reference.product import Product

launches = itertools.count()


def short(spec):
    """The spec without the last term of each sum."""
    a, b = spec.a.shape, spec.b.shape
    cut = {"a": spec.a._replace(shape=(*a[:-1], spec.k - 1)), "b": spec.b._replace(shape=(*b[:-2], spec.k - 1, b[-1]))}
    return spec.replace(k=spec.k - 1, **cut)


def commit(fault, spec, pointers):
    d = host_view(pointers[D], spec.d)
    before = d.copy()
    Product(short(spec) if fault == "lost-term" else spec).launch(pointers, 0)
    if fault == "unwritten":
        d[..., -1, :] = before[..., -1, :]
    elif fault == "overrun":
        ctypes.memset(pointers[D] + spec.d.span[1], 0, 1)
    elif fault == "gap":
        ctypes.memset(pointers[D] + spec.n * spec.d.itemsize, 0, 1)
    elif fault == "input":
        ctypes.memset(pointers[A] + spec.k * spec.a.itemsize, 0x11, 1)
    elif fault == "reads-d":
        d += 0 * before
    elif fault == "clears-c":
        d -= spec.beta * host_view(pointers[C], spec.c) * (pointers[C] == pointers[D])
    elif fault == "jitter" and next(launches) % 2:
        d[...] = np.nextafter(d, np.inf)
    elif fault == "every-other" and next(launches) % 2:
        d[..., 0, 0] += 1
    elif fault == "raise":
        raise RuntimeError("<script>\x1b[31m[bold]\x00 | *oops*")
    elif fault == "crash" and spec.a.dtype == "float32":
        ctypes.string_at(0)
    elif fault == "hang" and spec.a.dtype == "float32":
        pathlib.Path("hung").write_text(str(os.getpid()))
        time.sleep(600)


@unigemm.hookimpl
def unigemm_offers(spec, device):
    fault = os.environ["FAULT"]
    if device.kind != "cpu" or (fault == "no-int8" and spec.accumulator != "float32"):
        return unigemm.Refusal("it has only float32 sums on the CPU")
    if fault == "idle" or (fault == "one-row" and spec.m != 1):
        return unigemm.Refusal("it takes little")
    if fault == "offers" and spec.a.dtype == "float32":
        raise ZeroDivisionError("in the hook")
    print("chatter on standard output")
    faults = [None, "unwritten"] if fault == "second-algo" else [fault]
    return [
        unigemm.Offer(
            f"kernel {rank}", rank, lambda fault=fault: lambda pointers, stream: commit(fault, spec, pointers)
        )
        for rank, fault in enumerate(faults)
    ]
