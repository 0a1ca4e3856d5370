//! One file for each kind of fault. Those that pass between rows are planted by the simulator's
//! scheduler, sampler or detokeniser.

pub mod attn_precision;
pub mod chunked_prefill;
pub mod compaction;
pub mod decode_position;
pub mod detokenize;
pub mod draft_rollback;
pub mod fp16_overflow;
pub mod idle_row_bleed;
pub mod index_wrap;
pub mod kv_scale;
pub mod last_logit_index;
pub mod masked_row_nan;
pub mod pad_leak;
pub mod pad_write;
pub mod preemption;
pub mod prefix_resume;
pub mod rng_reseeded;
pub mod rng_shared;
pub mod rng_stuck;
pub mod rope_config;
pub mod rope_layout;
pub mod rope_precision;
pub mod rope_switch;
pub mod router_weights;
pub mod row_stride;
pub mod sampler_pick;
pub mod sampler_row_state;
pub mod stale_slot;
pub mod temperature_ignored;
pub mod tile_edge;
pub mod token_feedback;
pub mod top_k_ignored;
pub mod top_p_ignored;
pub mod weight_mapping;
pub mod window;
