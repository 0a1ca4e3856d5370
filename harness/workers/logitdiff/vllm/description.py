"""What the report says of a started engine."""

from __future__ import annotations

from typing import Any

from vllm.platforms import current_platform

from ..engine import Description
from . import numerics
from .forcing import Forcing
from .job import Job
from .platform import Platform


def describe(
    job: Job, platform: Platform, config: Any, forcing: Forcing, forces: bool
) -> Description:
    cache, tp = config.cache_config, config.parallel_config.tensor_parallel_size
    settings = ", ".join(platform.settings(config))
    facts = {
        "platform": current_platform.device_name,
        "tp": tp,
        "seq_len": config.model_config.max_model_len,
        "prefix_caching": "on" if cache.enable_prefix_caching else "off",
        "block_size": cache.block_size,
        "cache_tokens": cache.num_gpu_blocks and cache.num_gpu_blocks * cache.block_size,
        "quantization": platform.quantization(config),
        "forced_with": f"{settings}; forced by {forcing.method}" if forces else None,
        "free_with": None if forces and forcing.changes else f"{settings}; as served",
        **platform.facts(config),
    }
    description = numerics.derive(config, platform).describe(tp, platform.rounds_stochastically())
    if switch := job.long_rope_switch:
        is_long = config.model_config.max_model_len > switch
        description.numerics["long_rope"] = "long" if is_long else "short"
    description.facts = {name: str(value) for name, value in facts.items() if value}
    description.not_checked += [*_gaps(job, forcing), *platform.not_checked]
    return description


def _gaps(job: Job, forcing: Forcing) -> list[str]:
    gaps = []
    if forcing.changes:
        gaps.append(
            f"Forced tokens with {' or '.join(forcing.changes)}: "
            "this vLLM cannot force there, so only the free pass runs as served"
        )
    given = {*job.engine_options, *(["max_model_len"] if job.seq_len else [])}
    if fitted := [name for name in ("max_num_seqs", "max_model_len") if name not in given]:
        gaps.append(
            f"The {' and '.join(fitted)} that you serve: ours are fitted to the scenario, "
            "unless engine_options give them"
        )
    return gaps
