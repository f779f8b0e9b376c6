"""Finds what setup.sh built, in the folder that the script `run` names."""

import ctypes
import os
from functools import cache
from pathlib import Path


def home():
    return Path(os.environ["UNIGEMM_AMDSIM_DIR"])


@cache
def debian_library(pattern):
    return ctypes.CDLL(str(max((home() / "sid/usr/lib/x86_64-linux-gnu").glob(pattern))))
