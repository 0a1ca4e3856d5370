"""The reference's speed and memory beside transformers. Run by `cargo xtask bench`."""
