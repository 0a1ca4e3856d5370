"""NxD Inference 0.9's Llama, Mistral and Gemma 3, as a caller sees them, with their traps."""

import copy
import enum
import json
import os
from pathlib import Path
from types import SimpleNamespace

import torch
from cached_decoder import Decoder, causal, read_config
from gemma_decoder import GemmaDecoder
from stand_in import BAD_SLOTS, claim_cores, generate, publish, run_compiler
from torch.nn import functional


class OnDeviceSamplingConfig:
    def __init__(self, dynamic=False, global_topk=256):
        self.dynamic, self.global_topk = dynamic, global_topk


class TensorCaptureConfig:
    def __init__(self, modules_to_capture, capture_inputs=False):
        self.modules_to_capture, self.capture_inputs = modules_to_capture, capture_inputs


class QuantizationType(enum.Enum):
    PER_TENSOR_SYMMETRIC = "per_tensor_symmetric"


class KVQuantizationConfig:
    def __init__(self, quant_dtype=torch.float8_e4m3fn, direct_cast=True, **methods):
        """Trap: it takes its own saved form as it is, and then fails."""
        self.quant_dtype, self.direct_cast = quant_dtype, direct_cast
        self.k_quant_method = methods.get("k_quant_method", QuantizationType.PER_TENSOR_SYMMETRIC)
        assert direct_cast and self.k_quant_method == QuantizationType.PER_TENSOR_SYMMETRIC


class NeuronConfig:
    def __init__(self, **given):
        """Trap: an unknown keyword is ignored."""
        length, batch = given.get("seq_len", 128), given.get("batch_size", 1)
        defaults = {
            "batch_size": batch,
            "ctx_batch_size": batch,
            "seq_len": length,
            "max_length": length,
            "max_context_length": length,
            "tp_degree": 1,
            "torch_dtype": torch.bfloat16,
            "padding_side": "right",
            "is_continuous_batching": False,
            "enable_bucketing": False,
            "context_encoding_buckets": None,
            "token_generation_buckets": None,
            "on_device_sampling_config": None,
            "output_logits": False,
            "async_mode": False,
            "fused_qkv": False,
            "tensor_capture_config": None,
            "quantized": False,
            "quantized_checkpoints_path": None,
            "quantization_type": "per_tensor_symmetric",
            "quantization_dtype": "int8",
            "kv_quant_config": None,
        }
        vars(self).update({name: given.get(name, value) for name, value in defaults.items()})
        if isinstance(self.torch_dtype, str):
            self.torch_dtype = getattr(torch, self.torch_dtype)
        if isinstance(self.on_device_sampling_config, dict):
            self.on_device_sampling_config = OnDeviceSamplingConfig(
                **self.on_device_sampling_config
            )
        if isinstance(self.tensor_capture_config, dict):
            self.tensor_capture_config = TensorCaptureConfig(**self.tensor_capture_config)
        if isinstance(self.kv_quant_config, dict):
            self.kv_quant_config = KVQuantizationConfig(**self.kv_quant_config)
        assert self.quantized_checkpoints_path or not self.quantized, "a checkpoint is required"
        assert self.max_context_length <= self.max_length


class InferenceConfig:
    get_neuron_config_cls = staticmethod(lambda: NeuronConfig)

    def __init__(self, neuron_config, load_config=lambda _: None, **saved):
        self.neuron_config = neuron_config
        load_config(self)
        vars(self).update(saved)

    def save(self, folder):
        def plain(value):
            if isinstance(value, enum.Enum):
                return {"_name_": value.name, "_value_": value.value}
            return str(value).split(".")[1] if isinstance(value, torch.dtype) else vars(value)

        Path(folder, "neuron_config.json").write_text(json.dumps(self, default=plain))

    @classmethod
    def load(cls, model_path, **overrides):
        saved = json.loads(Path(model_path, "neuron_config.json").read_text()) | overrides
        if isinstance(saved["neuron_config"], dict):
            saved["neuron_config"] = NeuronConfig(**saved["neuron_config"])
        return cls(**saved)


class Gemma3InferenceConfig(InferenceConfig):
    def __init__(self, neuron_config, fused_spec_config=None, load_config=None):
        """Trap: it takes none of the keys that `load` passes."""
        super().__init__(neuron_config, load_config)


def load_pretrained_config(path):
    return lambda config: vars(config).update(read_config(path), _name_or_path=path)


def _graph(config, batch, buckets, longest):
    config = copy.deepcopy(config)
    settings = config.neuron_config
    settings.batch_size = batch
    settings.buckets = buckets if settings.enable_bucketing else [longest]
    config.pad_token_id = config.pad_token_id or 0
    return SimpleNamespace(config=config, neuron_config=settings, compiler_args="--auto-cast=none")


def _bucket(graph, width):
    """A width that fills a bucket exactly moves to the next, if there is one."""
    buckets = graph.neuron_config.buckets
    assert width <= buckets[-1], f"Input len {width} exceeds largest bucket"
    return next((bucket for bucket in buckets if width < bucket), width)


def _sample(logits, params, sampler):
    top_k, top_p, temperature = params.T[..., None]
    assert ((top_k > 0) & (top_k <= sampler.global_topk) & (temperature > 0)).all()
    if not sampler.dynamic:
        return logits.argmax(dim=1)
    best, ids = logits.topk(sampler.global_topk)
    chances = (
        (best / temperature).masked_fill(torch.arange(ids.shape[1]) >= top_k, -3000).softmax(1)
    )
    # Trap: top-p drops the token that crosses it.
    chances[:, 1:] *= (chances.cumsum(1)[:, 1:] <= top_p) | (top_p == 1)
    return ids.gather(1, chances.multinomial(1))[:, 0]


class NeuronLlamaForCausalLM:
    decoder_cls = Decoder
    get_config_cls = staticmethod(lambda: InferenceConfig)
    get_neuron_config_cls = staticmethod(lambda: NeuronConfig)

    def __init__(self, model_path, config):
        self.model_path, self.config = model_path, config
        own = self.neuron_config = config.neuron_config
        self.models = [
            _graph(
                config, own.ctx_batch_size, own.context_encoding_buckets, own.max_context_length
            ),
            _graph(config, own.batch_size, own.token_generation_buckets, own.max_length),
        ]
        self.context_encoding_model, self.token_generation_model = self.models

    @classmethod
    def save_quantized_state_dict(cls, model_path, config):
        own = config.neuron_config
        assert (own.quantization_type, own.quantization_dtype) == ("per_tensor_symmetric", "int8")
        decoder = cls.decoder_cls(model_path, own.torch_dtype, 1, 1)
        # Trap: the head is quantised too, even where it is tied to the embedding.
        decoder.weights.setdefault("lm_head.weight", decoder.table.clone())
        for name, weight in decoder.weights.items():
            if name.endswith(("_proj.weight", "lm_head.weight")):
                step = weight.float().abs().max() / 127
                weight.copy_((weight.float() / step).round() * step)
        torch.save(decoder.weights, own.quantized_checkpoints_path)

    def compile(self, compiled_model_path):
        own = self.neuron_config
        assert not own.is_continuous_batching or own.ctx_batch_size == 1, "only a single seq_id"
        # Trap: every prefill gathers a whole window of keys, however short its bucket.
        window = getattr(self.config, "sliding_window", None) or 0
        if self.context_encoding_model.neuron_config.buckets[0] < window - 1:
            raise RuntimeError(f"index {window - 2} is out of bounds for dimension 2")
        self.config.save(compiled_model_path)
        for graph in self.models:
            run_compiler(graph.neuron_config.batch_size, graph.compiler_args)
            # A planted fault that takes a flag and an option together.
            if own.fused_qkv and "--miscompile" in graph.compiler_args:
                BAD_SLOTS.add(1)
        Path(compiled_model_path, "model.pt").touch()

    def load(self, compiled_model_path):
        own = self.neuron_config
        assert Path(compiled_model_path, "model.pt").exists()
        claim_cores()
        shape = own.torch_dtype, own.batch_size, own.max_length
        self.decoder = self.decoder_cls(self.model_path, *shape)
        if own.quantized:
            # Trap: only now, after the whole compile, is a missing checkpoint noticed.
            self.decoder.weights = torch.load(own.quantized_checkpoints_path)
        if cache := own.kv_quant_config:
            assert os.environ["XLA_HANDLE_SPECIAL_SCALAR"] == os.environ["UNSAFE_FP8FNCAST"] == "1"
            self.decoder.round_for_cache = lambda new: new.to(cache.quant_dtype).to(new.dtype)
        torch.manual_seed(0)

    def __call__(self, **inputs):
        return self.forward(**inputs)

    def forward(self, input_ids, seq_ids, attention_mask, position_ids, sampling_params):
        own = self.neuron_config
        assert input_ids.dtype == seq_ids.dtype == position_ids.dtype == torch.int64
        assert input_ids.shape == position_ids.shape and seq_ids.shape == (len(input_ids),)
        assert sampling_params.shape == (len(input_ids), 3)
        run = self._prefill if position_ids.min() == 0 else self._decode
        logits = self.decoder.logits(run(input_ids, seq_ids, attention_mask, position_ids))
        # Trap: the head is padded for tensor parallelism.
        padded = functional.pad(logits, (0, own.tp_degree), value=torch.finfo().min)[:, None]
        if own.on_device_sampling_config is None:
            assert not own.output_logits, "output_logits needs a sampler"
            return SimpleNamespace(logits=padded, tokens=padded)
        tokens = _sample(logits, sampling_params, own.on_device_sampling_config)
        logits = padded if own.output_logits else None
        return SimpleNamespace(logits=logits, tokens=tokens, captured_tensors=self._captured())

    def _captured(self):
        """Each module's output, and then its input."""
        capture, tensors = self.neuron_config.tensor_capture_config, []
        for module in capture.modules_to_capture if capture else []:
            _, layer, *part = module.split(".")
            assert part in ([], ["post_attention_layernorm"])
            before, between, after = self.decoder.streams[2 * int(layer) :][:3]
            pair = [self.decoder.outputs[module], between] if part else [after, before]
            tensors += pair[: 1 + capture.capture_inputs]
        return tensors

    def _prefill(self, ids, slots, mask, positions):
        graph = self.context_encoding_model
        assert mask.shape == ids.shape and len(ids) % graph.neuron_config.batch_size == 0
        if not self.neuron_config.is_continuous_batching:
            slots = torch.arange(len(ids))
        length = _bucket(graph, ids.shape[1])
        extra = (0, length - ids.shape[1])
        ids = functional.pad(ids, extra, value=graph.config.pad_token_id)
        # Trap: padding has position 1, and the highest position marks the end. Which of two
        # equal ones a device takes is unknown, so this takes the harmful one.
        positions = functional.pad(positions, extra, value=1)
        ends = length - 1 - positions.flip(1).argmax(dim=1)
        hidden = self.decoder.prefill(ids, positions, slots, causal(length)[None])
        return hidden[torch.arange(len(ids)), ends]

    def _decode(self, ids, slots, mask, positions):
        batch = self.neuron_config.batch_size
        assert ids.shape[1] == 1
        length = _bucket(self.token_generation_model, mask.shape[1])
        assert positions.max() < length
        # Trap: the mask is over the cache before this step, so one entry too many is stale.
        mask = functional.pad(mask, (0, length - mask.shape[1]))
        # Trap: only a partial batch is sorted, and a copy of row 0 runs in each absent slot.
        if len(ids) == batch:
            slots = torch.arange(batch)
        rows = torch.zeros(batch, dtype=torch.int64).index_put_((slots,), torch.arange(len(ids)))
        return self.decoder.decode(ids[rows], positions[rows], positions[rows], mask[rows])[slots]


class HuggingFaceGenerationAdapter:
    def __init__(self, model):
        """Trap: it keeps the model's `forward` as it is now."""
        self.forward = model.forward

    def generate(self, input_ids, attention_mask, generation_config):
        lengths, rows = attention_mask.sum(1, keepdim=True), len(input_ids)

        def run(ids, mask, positions):
            return self.forward(
                ids, torch.arange(rows), mask, positions, torch.ones(rows, 3)
            ).tokens

        def then(tokens, step):
            places = lengths + step - 1
            return run(tokens, (torch.arange(places.max()) < places).long(), places)

        positions = (attention_mask.cumsum(1) - 1).masked_fill(attention_mask == 0, 1)
        generate(lambda: run(input_ids, attention_mask, positions), then, generation_config)


class NeuronGemma3ForCausalLM(NeuronLlamaForCausalLM):
    decoder_cls = GemmaDecoder
    get_config_cls = staticmethod(lambda: Gemma3InferenceConfig)


publish("neuronx_distributed.quantization.quantization_config", QuantizationType=QuantizationType)
publish(
    f"{__name__}.models.gemma3.modeling_gemma3", NeuronGemma3ForCausalLM=NeuronGemma3ForCausalLM
)
publish(
    f"{__name__}.models.mistral.modeling_mistral", NeuronMistralForCausalLM=NeuronLlamaForCausalLM
)
publish(f"{__name__}.models.config", OnDeviceSamplingConfig=OnDeviceSamplingConfig)
publish(f"{__name__}.models.config", TensorCaptureConfig=TensorCaptureConfig)
publish(f"{__name__}.models.llama.modeling_llama", NeuronLlamaForCausalLM=NeuronLlamaForCausalLM)
publish(f"{__name__}.utils.hf_adapter", load_pretrained_config=load_pretrained_config)
publish(f"{__name__}.utils.hf_adapter", HuggingFaceGenerationAdapter=HuggingFaceGenerationAdapter)
