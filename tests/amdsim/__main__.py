"""Attaches a simulated card and runs a module on it. Start it with the script `run`."""

import argparse
import runpy
import sys

import amdsim

from .cards import CARDS
from .runtime import Runtime

parser = argparse.ArgumentParser("tests/amdsim/run", description="Runs a Python module on a simulated AMD card.")
parser.add_argument("--devices", type=int, default=1, help="how many cards there are; 0 is ROCm without a card")
parser.add_argument("arch", choices=CARDS)
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

amdsim.attached = Runtime(CARDS[options.arch], options.devices)
sys.argv = [options.module, *options.arguments]
runpy.run_module(options.module, run_name="__main__", alter_sys=True)
