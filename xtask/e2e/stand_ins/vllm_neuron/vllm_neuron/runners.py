"""The two model runners. Neither loads a logits processor or replays a trace.

They compute each row afresh from the tokens that they have recorded for it. In the graph that
`STAND_IN_BAD_GRAPH` names, "device" or "host" by where it samples, the decode rows in
`STAND_IN_BAD_SLOTS` cannot see their prompt.
"""

import json
import os
import re
from pathlib import Path

import torch
from cached_decoder import causal
from stand_in import BAD_SLOTS
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.sample.sampler import Sampler
from vllm.v1.worker.gpu_input_batch import CachedRequestState, InputBatch

from .model import models, neuron_config


def sample_on_device(logits, params, sampler):
    """Traps: it sees only the best few, and its top-p drops the token that crosses the limit."""
    if sampler.all_greedy or params.temperature == 0:
        return int(logits.argmax())
    best, ids = logits.topk(min(params.top_k or sampler.max_top_k, sampler.max_top_k))
    chances = (best / params.temperature).softmax(0)
    chances[1:] *= (chances.cumsum(0)[1:] <= params.top_p) | (params.top_p == 1)
    return int(ids[chances.multinomial(1)])


class RunnerV1:
    def __init__(self, config, segmented):
        model, own = config.model_config, neuron_config.read(config)
        is_gpt_oss = model.hf_config.model_type == "gpt_oss"
        self.model = models.GptOss(model, own.quantization) if is_gpt_oss else models.Llama(model)
        self.segmented, self.chunk = segmented, config.scheduler_config.max_num_batched_tokens
        self.device_sampler = own.on_device_sampling_config
        self.gathers_logits = own.max_logprobs != 0
        self.is_async = config.scheduler_config.async_scheduling
        self.sampler = Sampler(logprobs_mode=model.logprobs_mode)
        self.requests, self.capture, self.passes = {}, own.tensor_capture, 0
        rows, length = config.scheduler_config.max_num_seqs, model.max_model_len
        cpu, vocabulary = torch.device("cpu"), model.get_vocab_size()
        self.input_batch = InputBatch(rows, length, length, cpu, vocabulary, [32], [32], [length])
        torch.manual_seed(0)

    def execute_model(self, scheduled):
        for name in scheduled.finished_req_ids:
            self.requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            prompt, params, cached = (
                new.prompt_token_ids,
                new.sampling_params,
                new.num_computed_tokens,
            )
            state = CachedRequestState(new.req_id, prompt, [], params, None, ([],), cached, [])
            self.requests[new.req_id] = state
        self.counts = scheduled.num_scheduled_tokens
        self._arrange_batch()
        return None if self.counts else EMPTY_MODEL_RUNNER_OUTPUT

    def _arrange_batch(self):
        """Trap: a row's place changes whenever it sits out a step, or another row leaves."""
        batch = self.input_batch
        for name in set(batch.req_id_to_index) - set(self.counts):
            batch.remove_request(name)
        for name in self.counts:
            if name not in batch.req_id_to_index:
                batch.add_request(self.requests[name])
        batch.condense()
        batch.refresh_metadata()

    @torch.inference_mode()
    @torch.compiler.set_stance("force_eager")
    def sample_tokens(self):
        names = list(self.input_batch.req_ids)
        requests = [self.requests[name] for name in names]
        logits = torch.stack([self._forward(row, request) for row, request in enumerate(requests)])
        tokens, scores = self._sample(logits, requests)
        # Trap: a chunk that is not a prompt's last is sampled too, and its token is dropped.
        kept = [
            [token] if request.num_computed_tokens >= request.num_prompt_tokens else []
            for request, token in zip(requests, tokens, strict=True)
        ]
        for request, new in zip(requests, kept, strict=True):
            request.output_token_ids.extend(new)
        places = {name: row for row, name in enumerate(names)}
        return ModelRunnerOutput(names, places, kept, scores and scores.tolists())

    def _forward(self, row, request):
        request.num_computed_tokens += self.counts[request.req_id]
        tokens = [*request.prompt_token_ids, *request.output_token_ids]
        length = request.num_computed_tokens
        visible = causal(length)
        graph = "device" if self.device_sampler else "host"
        if graph == os.environ.get("STAND_IN_BAD_GRAPH") and row in BAD_SLOTS:
            visible[request.num_prompt_tokens :, : request.num_prompt_tokens] = False
        # Trap: without segments, each chunk of a prompt attends to itself alone.
        for start in range(0, 0 if self.segmented else request.num_prompt_tokens, self.chunk):
            visible[start : min(start + self.chunk, request.num_prompt_tokens), :start] = False
        logits = self.model.last_logits(torch.tensor([tokens[:length]]), visible)
        if self.capture:
            self._write_capture(request, range(length - self.counts[request.req_id], length))
        return logits

    def _write_capture(self, request, new):
        """Trap: padding repeats the last position."""
        kind = "prefill_s" if new.start < request.num_prompt_tokens else "decode_b"
        positions, self.passes = [*new, new[-1], new[-1]], self.passes + 1
        name = f"{kind}{len(positions)}_{self.passes}"
        folder = Path(self.capture["capture_dir"], "dp0", name)
        for module, values in self.model.decoder.outputs.items():
            is_asked = any(re.fullmatch(it, f"model.{module}") for it in self.capture["modules"])
            if is_asked and values.dim() == 3:
                (folder / f"model.{module}").mkdir(parents=True)
                torch.save(values[0, positions], folder / f"model.{module}/rank0.pt")
        meta = {"req_ids": [request.req_id], "positions": positions, "dp_rank": 0}
        (folder / f"{name}_meta.json").write_text(json.dumps(meta))

    def _sample(self, logits, requests):
        if not self.device_sampler:
            output = self.sampler(
                logits=logits, sampling_metadata=self.input_batch.sampling_metadata
            )
            return output.sampled_token_ids[:, 0].tolist(), output.logprobs_tensors
        params = [request.sampling_params for request in requests]
        tokens = [
            sample_on_device(*pair, self.device_sampler)
            for pair in zip(logits, params, strict=True)
        ]
        # Trap: vLLM's -1, for all of them, gets none.
        count = max(own.logprobs or 0 for own in params)
        if count <= 0 or not self.gathers_logits or self._drops_logprobs():
            return tokens, None
        return tokens, Sampler.gather_logprobs(logits, count, torch.tensor(tokens))

    def _drops_logprobs(self):
        return self.is_async


class RunnerV2(RunnerV1):
    """Trap: it has no sampler on the host."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        del self.sampler

    def _drops_logprobs(self):
        return False
