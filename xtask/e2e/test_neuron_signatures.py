"""The optimum-neuron adapters' calls, against the source of the wheels that they claim.

PyPI has only empty placeholders of AWS's own packages, so theirs cannot be checked this way.
"""

import ast

import neuron_stacks
import pytest
import tools

ADAPTERS = tools.ROOT / "harness" / "workers" / "logitdiff" / "neuron"
# Subclasses come before their bases. Not every version has every class.
LEGACY_CLASSES = ["NeuronModelForCausalLM", "NeuronDecoderModel"]
CURRENT_CLASSES = [
    "NxDModelForCausalLM",
    "NxDPreTrainedModel",
    "NeuronModelForCausalLM",
    "NeuronPreTrainedModel",
]


class Wheel:
    def __init__(self, version, classes):
        name = f"optimum-neuron-{version}-alone"
        root = neuron_stacks.site_packages(name, [f"optimum-neuron=={version}"]) / "optimum/neuron"
        patterns = ["modeling.py", "modeling_decoder.py", "models/inference/**/*.py"]
        sources = [path.read_text() for pattern in patterns for path in root.glob(pattern)]
        self.classes = [
            node
            for name in classes
            for source in sources
            if f"class {name}" in source
            for node in ast.parse(source).body
            if isinstance(node, ast.ClassDef) and node.name == name
        ]

    def check_call(self, method, positional, keywords):
        """Stricter than Python: `**kwargs` would swallow a keyword that has been renamed."""
        members = (member for cls in self.classes for member in cls.body)
        arguments = next(m.args for m in members if getattr(m, "name", None) == method)
        names = [argument.arg for argument in arguments.args[1:]]
        assert positional <= len(names) and set(keywords) <= set(names[positional:]), method
        required = names[: len(names) - len(arguments.defaults)]
        assert set(required[positional:]) <= set(keywords), method

    def attributes(self):
        nodes = (node for cls in self.classes for node in ast.walk(cls))
        stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        return {node.attr for node in stored}


def call_in(adapter, method):
    """How many arguments the adapter's fullest call of `method` has by position, and its others."""
    nodes = ast.walk(ast.parse((ADAPTERS / f"{adapter}.py").read_text()))
    calls = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "attr", "") == method]
    call = max(calls, key=lambda call: len(call.keywords))
    # The only starred argument is a pair of ids and their mask.
    positional = sum(2 if isinstance(argument, ast.Starred) else 1 for argument in call.args)
    return positional, [keyword.arg for keyword in call.keywords if keyword.arg]


@pytest.mark.parametrize("version", ["0.0.21", "0.0.24", "0.0.28", "0.1.0"])
def test_the_legacy_adapter(version):
    wheel = Wheel(version, LEGACY_CLASSES)
    for method in ["prepare_inputs_for_prefill", "prepare_inputs_for_decode"]:
        wheel.check_call(method, *call_in("optimum_legacy", method))
    # optimum's `from_pretrained` takes `export` itself, and adds the config.
    _, keywords = call_in("optimum_legacy", "from_pretrained")
    wheel.check_call("_export", 2, set(keywords) - {"export"})
    wheel.check_call("forward", 0, ["input_ids", "cache_ids", "start_ids"])
    assert {"continuous_batching", "max_length"} <= wheel.attributes()


@pytest.mark.parametrize("version", ["0.2.2", "0.3.0", "0.4.1", "0.4.4"])
def test_the_current_adapter(version):
    wheel = Wheel(version, CURRENT_CLASSES)
    for method in ["export", "forward", "save", "get_compiler_args"]:
        wheel.check_call(method, *call_in("optimum_current", method))
    shape = ["config", "batch_size", "sequence_length", "tensor_parallel_size"]
    wheel.check_call("get_neuron_config", 1, shape)
    assert {"neuron_config", "token_generation_model"} <= wheel.attributes()
    assert {
        *("continuous_batching", "sequence_length", "max_context_length"),
        *("on_device_sampling", "output_logits", "max_topk"),
    } <= Wheel(version, ["NxDNeuronConfig"]).attributes()
