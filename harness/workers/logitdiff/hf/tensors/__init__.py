"""Finds the modules at fault from a device's tensors, which are matched by value."""
