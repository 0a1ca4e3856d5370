"""Forces tokens under vllm-neuron."""

from __future__ import annotations

import os
from typing import Any

from .forcing import Forcing, next_token
from .options import SAMPLER, with_neuron_config


class SamplerHook(Forcing):
    """The plugin loads no logits processors and has no trace replay.

    With the device's sampler off, it uses model runner V1, which calls vLLM's sampler on the host.
    """

    method = "a hook on the host's sampler"

    def configure(self, served: dict[str, Any]) -> dict[str, Any]:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        options = {**super().configure(served), "async_scheduling": False, "max_logprobs": -1}
        options["worker_extension_cls"] = f"{__name__}.WorkerExtension"
        return with_neuron_config(options, {SAMPLER: None})

    def attach(self, engine: Any) -> None:
        engine.collective_rpc("logitdiff_hook_sampler")


class WorkerExtension:
    """vLLM mixes this into the worker of every rank, each of which samples for itself."""

    model_runner: Any

    def logitdiff_hook_sampler(self) -> None:
        runner = self.model_runner

        def overwrite(_sampler: Any, _arguments: Any, output: Any) -> None:
            for row, name in enumerate(runner.input_batch.req_ids):
                request = runner.requests[name]
                token = next_token(request.sampling_params, len(request.output_token_ids))
                if token is not None:
                    output.sampled_token_ids[row] = token

        runner.sampler.register_forward_hook(overwrite)
