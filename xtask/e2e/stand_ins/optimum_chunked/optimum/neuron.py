"""optimum-neuron after 0.4.5 as a caller sees it, where it prefills in chunks.

With `STAND_IN_BAD_CHUNKS`, a chunk does not see the one before it.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import torch
from cached_decoder import Decoder, causal, read_config
from stand_in import generate, publish, run_compiler


class NeuronModelForCausalLM:
    @classmethod
    def get_neuron_config(cls, path, config, batch_size, sequence_length, tensor_parallel_size):
        """Trap: a long model has chunks though nobody asked."""
        return SimpleNamespace(
            batch_size=batch_size,
            sequence_length=sequence_length,
            tp_degree=tensor_parallel_size,
            torch_dtype=config.torch_dtype,
            max_topk=256,
            prefill_chunk_size=1024 if sequence_length > 1024 else 0,
        )

    @classmethod
    def export(cls, model_id, config, neuron_config, load_weights):
        run_compiler(neuron_config.batch_size, "")
        saved = json.dumps(vars(neuron_config), default=lambda dtype: str(dtype).split(".")[1])
        return SimpleNamespace(save=lambda to: Path(to, "neuron_config.json").write_text(saved))

    @classmethod
    def from_pretrained(cls, folder):
        return cls(folder, **json.loads(Path(folder, "neuron_config.json").read_text()))

    def __init__(self, folder, **settings):
        """Trap: there is no `context_encoding_model`."""
        own = self.neuron_config = SimpleNamespace(**settings)
        assert own.prefill_chunk_size, "without chunks, test the real wheel"
        shape = getattr(torch, own.torch_dtype), own.batch_size, own.sequence_length
        self.decoder = Decoder(Path(folder, "checkpoint"), *shape)
        self.config = SimpleNamespace(**read_config(Path(folder, "checkpoint")))
        self.token_generation_model = SimpleNamespace(config=SimpleNamespace(pad_token_id=0))

    def generate(self, input_ids, attention_mask, generation_config):
        rows, size = len(input_ids), self.neuron_config.prefill_chunk_size
        others = torch.arange(rows), torch.ones(rows, 3)
        positions = (attention_mask.cumsum(1) - 1).masked_fill(attention_mask == 0, 1)

        def first():
            for ids, own in zip(input_ids.split(size, 1), positions.split(size, 1), strict=True):
                logits = self.prefill_chunk(ids, own, *others)
            return logits

        def then(tokens, step):
            return self.forward(tokens, positions.amax(1, keepdim=True) + step, *others)

        generate(first, then, generation_config)

    def prefill_chunk(self, input_ids, position_ids, seq_ids, sampling_params):
        """Trap: it gives logits, even where decoding gives tokens."""
        own, width = self.neuron_config, input_ids.shape[1]
        assert width <= own.prefill_chunk_size
        assert len(input_ids) == (1 if own.continuous_batching else own.batch_size)
        cached = torch.arange(own.sequence_length) < position_ids[:, :1]
        if os.environ.get("STAND_IN_BAD_CHUNKS"):
            cached[:] = False
        # Trap: padding is known only by a position that does not rise.
        real = position_ids.diff(prepend=position_ids[:, :1] - 1) > 0
        visible = torch.cat(
            [cached[:, None].expand(-1, width, -1), causal(width) & real[:, None]], 2
        )
        hidden = self.decoder.extend(input_ids, position_ids, seq_ids, visible)
        logits = self.decoder.logits(hidden[torch.arange(len(hidden)), position_ids.argmax(1)])
        return [logits[:, None]] * 2 if own.output_logits else logits[:, None]

    def forward(self, input_ids, position_ids, seq_ids, sampling_params):
        own = self.neuron_config
        if input_ids.shape[1] > 1:
            raise ValueError("a model with chunks is prefilled by prefill_chunk()")
        rows = torch.zeros(own.batch_size, dtype=torch.int64)
        rows[seq_ids] = torch.arange(len(seq_ids))
        ids, positions = input_ids[rows], position_ids[rows]
        cached = torch.arange(own.sequence_length) < positions
        logits = self.decoder.logits(self.decoder.decode(ids, positions, positions, cached))[
            seq_ids
        ]
        if not own.on_device_sampling:
            return logits[:, None]
        assert (sampling_params[:, 0] == 1).all(), "only greedy sampling has a stand-in"
        return [logits.argmax(1), logits[:, None]] if own.output_logits else logits.argmax(1)


publish(
    f"{__name__}.models.auto_model", get_neuron_model_class=lambda *_, **__: NeuronModelForCausalLM
)
