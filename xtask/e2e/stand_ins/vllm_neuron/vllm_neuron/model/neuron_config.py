from dataclasses import dataclass, fields


@dataclass
class OnDeviceSamplingConfig:
    all_greedy: bool = False
    deterministic: bool = False
    max_top_k: int = 256


@dataclass
class NeuronConfig:
    on_device_sampling_config: OnDeviceSamplingConfig | None = None
    max_logprobs: int = 0
    fp8_packed_kv: bool = False
    tensor_capture: dict | None = None
    quantization: str | None = None
    num_seqs_buckets: list[int] | None = None
    num_batched_tokens_buckets: list[int] | None = None
    kv_segment_size_buckets: list[int] | None = None
    decode_context_length_buckets: list[int] | None = None

    @classmethod
    def from_dict(cls, given):
        """Traps: an unknown key is ignored, and only an explicit None turns the sampler off."""
        config = cls(**{f.name: given[f.name] for f in fields(cls) if f.name in given})
        if (sampler := given.get("on_device_sampling_config", {})) is not None:
            config.on_device_sampling_config = OnDeviceSamplingConfig(**sampler)
        return config


def read(vllm_config):
    given = vllm_config.additional_config.get("neuron_config", {})
    return NeuronConfig.from_dict({"max_logprobs": vllm_config.model_config.max_logprobs, **given})
