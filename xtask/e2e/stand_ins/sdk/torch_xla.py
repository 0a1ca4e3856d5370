"""Imported by optimum-neuron, which uses it only for training."""

from stand_in import publish_unused

publish_unused("torch_xla.core.xla_model", "torch_xla.runtime")
