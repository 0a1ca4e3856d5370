"""What every stand-in shares: its modules, the compiler and the planted fault."""

import importlib.machinery
import os
import shlex
import subprocess
import sys
import types

# A prompt's cache entries land one place too far in these slots.
BAD_SLOTS = {int(slot) for slot in os.environ.get("STAND_IN_BAD_SLOTS", "").split(",") if slot}


def publish(name, **members):
    """Makes `name` an importable module with these members."""
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        parent, _, child = name.rpartition(".")
        if parent:
            publish(parent, **{child: module})
    vars(sys.modules[name]).update(members, __path__=[])


def publish_unused(*names):
    """Modules whose other members can be imported, and fail the test if they are used."""

    def unused(member):
        if member.startswith("__"):
            raise AttributeError(member)

        def refuse(*_, **__):
            raise NotImplementedError(f"{member} has no stand-in")

        return type(member, (), {"__init__": refuse})

    for name in names:
        publish(name, __getattr__=unused)


def generate(first, then, config):
    """A library's own loop. `first()` and `then(tokens, step)` give logits or the device's picks.

    With `STAND_IN_BAD_LIBRARY`, it feeds each row its neighbour's token.
    """
    assert not config.do_sample
    outputs = first()
    for step in range(1, config.max_new_tokens):
        picks = outputs.argmax(-1) if outputs.is_floating_point() else outputs
        tokens = picks.reshape(-1, 1)
        outputs = then(tokens.roll(1) if os.environ.get("STAND_IN_BAD_LIBRARY") else tokens, step)


def run_compiler(batch, flags):
    """By name and with inherited streams, as the stacks run it."""
    subprocess.check_call(["neuronx-cc", "compile", f"--batch={batch}", *shlex.split(flags)])


def claim_cores():
    """Trap: the runtime gives one core or whole devices, and says so only at load."""
    asked = int(os.environ.get("NEURON_RT_NUM_CORES", 0))
    if asked > 1 and asked % int(os.environ.get("STAND_IN_CORES", 2)):
        raise RuntimeError("NEURON_RT_NUM_CORES must request one core, or the whole device")
