"""vllm-neuron 0.29 as a caller sees it: a platform plugin for the real vLLM, with its traps."""


def register():
    return "vllm_neuron.platform.NeuronPlatform"
