import os
import sys

from vllm.platforms import Platform, PlatformEnum

from .model import neuron_config


def _use_v2(config):
    """V2 is the default, and cannot sample on the host."""
    able = neuron_config.read(config).on_device_sampling_config and not config.speculative_config
    asked = os.environ.get("VLLM_USE_V2_MODEL_RUNNER")
    assert able or asked != "1", "model runner V2 does not support this configuration"
    return bool(able) and asked != "0"


class NeuronPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "neuron"
    device_type = "cpu"
    # Trap: gpt-oss's checkpoints name mxfp4.
    supported_quantization = ("neuron_quant", "compressed-tensors", "modelopt")

    @classmethod
    def apply_config_platform_defaults(cls, config):
        """Trap: level 2 is taken for vLLM's default, and lowered, unless argv has it."""
        is_chosen = any(word.startswith("--optimization-level") for word in sys.argv)
        if config.optimization_level == 2 and not is_chosen:
            config.optimization_level = type(config.optimization_level)(1)

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.config import VllmConfig

        VllmConfig.use_v2_model_runner = property(_use_v2)
        VllmConfig._validate_v2_model_runner = lambda _: None

    @classmethod
    def check_and_update_config(cls, config):
        mode = "Async" if config.scheduler_config.async_scheduling else ""
        config.parallel_config.worker_cls = "vllm_neuron.worker.NeuronWorker"
        config.scheduler_config.scheduler_cls = f"vllm_neuron.scheduler.Neuron{mode}Scheduler"

    @classmethod
    def update_block_size_for_backend(cls, config):
        if not config.cache_config.user_specified_block_size:
            config.cache_config.block_size = 32

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False
