"""The plugin's models, which are built from the checkpoint's config alone."""

import os

import torch
from cached_decoder import Decoder


class Llama:
    def __init__(self, model_config):
        # Trap: vLLM's own dtype is never read.
        dtype = os.environ.get("STAND_IN_DTYPE") or model_config.hf_config.dtype or "bfloat16"
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        self.decoder = Decoder(model_config.model, dtype, 1, model_config.max_model_len)

    def parameters(self):
        return self.decoder.weights.values()

    def last_logits(self, ids, visible):
        positions = torch.arange(ids.shape[1])[None]
        hidden = self.decoder.prefill(ids, positions, torch.tensor([0]), visible[None])
        return self.decoder.logits(hidden[0, -1])


class GptOss:
    """Trap: on Trainium3, and unasked, what enters the experts becomes MXFP8."""

    def __init__(self, model_config, quantization):
        from transformers import AutoModelForCausalLM, Mxfp4Config

        self.model = AutoModelForCausalLM.from_pretrained(
            model_config.model, dtype="bfloat16", quantization_config=Mxfp4Config(dequantize=True)
        )
        self.parameters = self.model.parameters
        on_trainium3 = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") == "trn3"
        if quantization == "mxfp4" or (on_trainium3 and quantization is None):
            for layer in self.model.model.layers:
                layer.mlp.experts.register_forward_pre_hook(lambda _, x: (_mxfp8(x[0]), *x[1:]))

    def last_logits(self, ids, _visible):
        return self.model(ids).logits[0, -1].float()


def _mxfp8(values):
    blocks = values.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(values.dtype)
