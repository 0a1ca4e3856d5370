"""Faults whose author had not seen the replays."""

from .engine import Healthy

ENGINES: list[type[Healthy]] = []
