"""Faults that were planted blind, and that replays have since been written for."""

from . import first, second

ENGINES = first.ENGINES + second.ENGINES
