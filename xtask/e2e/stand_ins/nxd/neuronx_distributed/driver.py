"""Answers what optimum-neuron would read from the driver's files under /proc, /dev and /sys."""

import contextlib
import importlib

ANSWERS = {
    "system": {"get_neuron_devices_count": lambda: 1, "cores_per_device": lambda: 2},
    "instance": {"get_instance_name": lambda: "inf2.xlarge"},
    "neuron_device_memory": {"get_neuron_device_memory": lambda: "no device memory"},
}


def plug_in():
    for name, answers in ANSWERS.items():
        with contextlib.suppress(ModuleNotFoundError):
            vars(importlib.import_module(f"optimum.neuron.utils.{name}")).update(answers)
