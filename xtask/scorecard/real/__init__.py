"""Wrong-output bugs of released engines, with what it takes to reproduce each.

`catalogue` reads the entries, `releases` installs engines, `checkpoints` builds the tiny models,
and `confirm` measures a release against a plain forward pass. Nothing here uses logitdiff.
The files in `scripts` run inside a release's environment.
"""
