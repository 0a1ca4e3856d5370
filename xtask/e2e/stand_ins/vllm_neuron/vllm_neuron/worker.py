import os
from pathlib import Path

import torch
from stand_in import run_compiler
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .model import neuron_config
from .runners import RunnerV1, RunnerV2

SEGMENT_SIZES = {512, 1024, 2048, 4096, 8192}


class NeuronWorker(WorkerBase):
    def init_device(self):
        ranks = self.parallel_config.world_size
        assert "NEURON_RT_VISIBLE_CORES" not in os.environ, "set NEURON_VISIBLE_DEVICES instead"
        cores = os.environ.get("NEURON_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
        assert len(cores.split(",")) == ranks, f"{cores} are not {ranks} cores"
        assert os.environ.get("NEURON_SKIP_EFA_AFFINITY"), "no EFA interface at the core's address"
        segmented = self._check_shapes(neuron_config.read(self.vllm_config))
        runner = RunnerV2 if self.vllm_config.use_v2_model_runner else RunnerV1
        self.model_runner = runner(self.vllm_config, segmented)

    def _check_shapes(self, own):
        scheduler, length = self.scheduler_config, self.model_config.max_model_len
        chunk = min(scheduler.max_num_batched_tokens, length)
        assert not own.num_seqs_buckets or own.num_seqs_buckets[-1] == scheduler.max_num_seqs
        assert not own.num_batched_tokens_buckets or own.num_batched_tokens_buckets[-1] == chunk
        segmented = own.kv_segment_size_buckets or (chunk < length and chunk in SEGMENT_SIZES)
        segmented = segmented and (own.fp8_packed_kv or self.cache_config.cache_dtype == "auto")
        assert segmented or not self.cache_config.enable_prefix_caching, "APC needs segments"
        assert own.on_device_sampling_config or not scheduler.async_scheduling, "async needs it"
        return segmented

    def load_model(self, **_):
        pass

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_kv_cache_spec(self):
        sizes = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.int8}
        return {"layer": FullAttentionSpec(block_size=self.cache_config.block_size, **sizes)}

    def determine_available_memory(self):
        return 1 << 17

    def initialize_from_config(self, _):
        pass

    def compile_or_warm_up_model(self):
        sampler = "device" if self.model_runner.device_sampler else "host"
        graph = f"{type(self.model_runner).__name__}-{sampler}"
        cached = Path(os.environ["VLLM_CACHE_ROOT"], "neuron", graph)
        if self.rank == 0 and not cached.exists():
            level = int(self.vllm_config.optimization_level)
            run_compiler(self.scheduler_config.max_num_seqs, f"{graph} -O{level}")
            cached.mkdir(parents=True)
        return CompilationTimes(0, 0)

    def execute_model(self, scheduled):
        return self.model_runner.execute_model(scheduled)

    def sample_tokens(self, _):
        return self.model_runner.sample_tokens()
