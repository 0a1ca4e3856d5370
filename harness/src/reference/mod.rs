//! The right logits for given tokens, and how far rounding alone moves them.

pub mod decoder;
pub mod fault;
pub mod golden;
pub mod measure;
pub mod source;
