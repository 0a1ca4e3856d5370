"""A vLLM worker whose paged attention is written in torch, since PyPI's wheel has no CPU kernels.

The scheduler, block tables, model runner, models and sampler are vLLM's own. `STAND_IN_FAULT`
lists the faults below that are planted.
"""

import os
from itertools import pairwise

import torch
from torch.nn import functional
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

FAULTS = os.environ.get("STAND_IN_FAULT", "").split(",")
PADDING = -1


def map_slots(starts, positions, block_table, slots, block_size):
    slots.fill_(PADDING)
    rows = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    positions = positions[: len(rows)]
    blocks = block_table[rows, positions // block_size]
    slots[: len(rows)] = blocks * block_size + positions % block_size


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """Each cache is [blocks, heads, block size, head size]."""
    [tokens] = torch.where(slots[: len(keys)] != PADDING)
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places] = keys[tokens].to(key_cache.dtype)
    value_cache[blocks, :, places] = values[tokens].to(value_cache.dtype)


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for row, (start, end) in enumerate(pairwise(starts)):
        length, new = int(seq_lens[row]), end - start
        if new == 0 or length == 0:
            continue
        blocks = block_table[row, : (length + block_size - 1) // block_size].long()
        places, asked = torch.arange(length), torch.arange(length - new, length)[:, None]
        visible = places <= asked
        if isinstance(window := rest["sliding_window"], int) and window > 0:
            visible &= places > asked - window

        if "neighbours-block" in FAULTS and row == 2 and new == 1:
            blocks[0] = block_table[1, 0]
        if "third-block" in FAULTS and len(blocks) > 2:
            blocks[2] = blocks[0]
        if "chunk-mask" in FAULTS and 1 < new < length:
            visible = places <= asked - (length - new)

        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].to(query.dtype)
            for cache in (key_cache, value_cache)
        )
        queries = query[start:end].transpose(0, 1)
        mixed = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=rest["scale"], enable_gqa=True
        )
        output[start:end] = mixed[0].transpose(0, 1)
        if "nan" in FAULTS and length > 100:
            output[start:end] = torch.nan


def keep_best(logits, top_k, top_p):
    logits.copy_(apply_top_k_top_p_pytorch(logits, top_k, top_p))


def mask_by_grammar(worker, logits, batch, requests, bitmask):
    """vLLM's own kernel for this does not run in Triton's interpreter."""
    masks = torch.from_numpy(bitmask)[:: worker.mask_stride] if requests else []
    for request, words in zip(requests, masks, strict=True):
        allowed = (words[:, None] >> torch.arange(32) & 1).flatten()[: logits.shape[1]]
        logits[batch.cu_num_logits[batch.req_ids.index(request)], allowed == 0] = -torch.inf


StructuredOutputsWorker.apply_grammar_bitmask = mask_by_grammar
torch.ops._C.cpu_topk_topp_exact = keep_best
torch.ops._C.init_cpu_memory_env = lambda *_: None
# Older releases look this up even where it is not used.
torch.ops._C.silu_and_mul = None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = write_cache
ops.cpu_attention_with_kv_cache = attend


class Worker(CPUWorker):
    pass
