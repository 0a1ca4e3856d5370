"""The keys of published config.json files that decide a model's shape and mathematics."""

from typing import Any


def decoder(kind: str, layers: int, width: int, heads: tuple[int, int], **more: Any) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads[0]}
    return {"model_type": kind, **sizes, "num_key_value_heads": heads[1], **more}


def rope(kind: str, factor: float, trained: int, **more: Any) -> Any:
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        **more,
    }


# fmt: off
CONFIGS: dict[str, Any] = {
    "Llama-3.1-405B": decoder(
        "llama", 126, 16384, (128, 8), intermediate_size=53248, vocab_size=128256,
        max_position_embeddings=131072, rope_theta=5e5, bos_token_id=128000, eos_token_id=128001,
        rope_scaling=rope("llama3", 8.0, 8192, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "Mixtral-8x22B": decoder(
        "mixtral", 56, 6144, (48, 8), intermediate_size=16384, vocab_size=32000, rope_theta=1e6,
        num_local_experts=8, num_experts_per_tok=2, sliding_window=None,
    ),
    "Qwen3-0.6B": decoder(
        "qwen3", 28, 1024, (16, 8), head_dim=128, intermediate_size=3072, vocab_size=151936,
        max_position_embeddings=40960, rope_theta=1e6, tie_word_embeddings=True,
        sliding_window=None, max_window_layers=28, bos_token_id=151643, eos_token_id=151645,
    ),
    "Qwen3-30B-A3B": decoder(
        "qwen3_moe", 48, 2048, (32, 4), head_dim=128, intermediate_size=6144, vocab_size=151936,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
        max_position_embeddings=40960, rope_theta=1e6, rms_norm_eps=1e-6, eos_token_id=151645,
    ),
    "gpt-oss-120b": decoder(
        "gpt_oss", 36, 2880, (64, 8), head_dim=64, intermediate_size=2880, vocab_size=201088,
        num_local_experts=128, num_experts_per_tok=4, sliding_window=128, swiglu_limit=7.0,
        layer_types=["sliding_attention", "full_attention"] * 18, rope_theta=150000,
        rope_scaling=rope("yarn", 32.0, 4096, truncate=False), pad_token_id=199999,
        eos_token_id=200002, quantization_config={"quant_method": "mxfp4"},
    ),
    "DeepSeek-V3": decoder(
        "deepseek_v3", 61, 7168, (128, 128), intermediate_size=18432, vocab_size=129280,
        kv_lora_rank=512, q_lora_rank=1536, qk_nope_head_dim=128, qk_rope_head_dim=64,
        v_head_dim=128, first_k_dense_replace=3, moe_intermediate_size=2048, n_group=8,
        topk_group=4, n_routed_experts=256, num_experts_per_tok=8, routed_scaling_factor=2.5,
        num_nextn_predict_layers=1, max_position_embeddings=163840, rope_theta=10000,
        rope_scaling=rope("yarn", 40, 4096, mscale=1.0, mscale_all_dim=1.0),
    ),
    "Nemotron-3-Nano-30B-A3B": decoder(
        "nemotron_h", 52, 2688, (32, 2), head_dim=128, intermediate_size=1856, vocab_size=131072,
        hybrid_override_pattern="MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME", expand=2,
        mamba_num_heads=64, mamba_head_dim=64, n_groups=8, ssm_state_size=128, chunk_size=128,
        n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5,
    ),
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe", "image_token_id": 248056, "video_token_id": 248057,
        "text_config": decoder(
            "qwen3_5_moe_text", 40, 2048, (16, 2), head_dim=256, vocab_size=248320,
            layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 10, eos_token_id=248044,
            linear_num_key_heads=16, linear_num_value_heads=32, num_experts=256,
            num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
            rope_parameters={
                "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                "mrope_interleaved": True, "mrope_section": [11, 11, 10],
            },
        ),
        "vision_config": {
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
            "out_hidden_size": 2048,
        },
    },
}
# fmt: on
ON_THE_HUB = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
