"""Measures the judge, and the peers' rules on the same runs. Run by `cargo xtask scorecard`."""
