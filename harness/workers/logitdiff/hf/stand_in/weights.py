"""Random weights under which every part of a model matters to its logits."""

from __future__ import annotations

from typing import Any

import torch

from .shrink import SPECIAL_TOKENS, VOCABULARY

# About that of a trained model.
LOGIT_SPREAD = 2.5
# Enough for a query to favour a few keys, so that positions matter.
SCORE_SPREAD = 1.7
# Of norms about their initial gains, and of biases.
VECTOR_SPREAD = 0.15


@torch.no_grad()
def draw(model: Any) -> None:
    """Runs the model too, and so raises if its config does not work."""
    buffers = [(name, it) for name, it in model.named_buffers() if name.endswith("bias")]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if tensor.is_floating_point():
            _draw(tensor, model.get_submodule(name.rpartition(".")[0]), name)
    for module in model.modules():
        _sharpen(module)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # The model's own multipliers decide how large these two must be.
    _, norms = _run(model)
    if norms:
        embedding.weight /= norms[0][1]
    gains = norms[-1][0].weight if norms else None
    is_tied = head is None or head.weight is embedding.weight
    # Some norms multiply by one plus their weight.
    offset = float(gains is not None and gains.mean() < 0.5)
    if is_tied and gains is not None:
        # Mixed signs keep a tied head from always predicting the token that it was given.
        gains[::2] = -(gains[::2] + offset) - offset
    # A cap on the logits would hide their size, so they start small.
    factor = 0.01
    for _ in range(2):
        if is_tied and gains is not None:
            gains.copy_((gains + offset) * factor - offset)
        else:
            (head or embedding).weight *= factor
        factor = LOGIT_SPREAD / _run(model)[0].std()
    if not torch.isfinite(factor):
        raise ArithmeticError("its logits are not finite")


def _draw(tensor: torch.Tensor, module: Any, name: str) -> None:
    noise = torch.randn_like(tensor)
    # Some tensors, such as decay rates, work only near where they start.
    is_patterned = tensor.numel() > 1 and tensor.mean().abs() > tensor.std()
    if tensor.ndim < 2 or is_patterned or name.endswith("bias") or "Norm" in type(module).__name__:
        # The model scales such a gain up again, and would be chaotic with more noise than gain.
        is_small_gain = 0 < tensor.min() == tensor.max() < VECTOR_SPREAD / 3
        tensor += VECTOR_SPREAD * noise * (tensor if is_small_gain else 1)
    elif isinstance(module, torch.nn.Embedding):
        tensor.copy_(noise)
    else:
        inputs = tensor.shape[0 if type(module).__name__ == "Conv1D" else -1]
        tensor.copy_(noise / inputs**0.5)


def _sharpen(attention: Any) -> None:
    scaling, size = getattr(attention, "scaling", None), getattr(attention, "head_dim", None)
    if isinstance(scaling, float) and isinstance(size, int):
        for name in ("q_norm", "q_proj"):
            weight = getattr(getattr(attention, name, None), "weight", None)
            if weight is not None:
                offset = float(name == "q_norm" and weight.mean() < 0.5)
                weight.copy_((weight + offset) * SCORE_SPREAD / (scaling * size**0.5) - offset)
                return


def _run(model: Any) -> tuple[torch.Tensor, list[tuple[Any, torch.Tensor]]]:
    """The logits of a row, and each norm of the residual stream in turn with its input's size."""
    norms, width = [], model.get_input_embeddings().weight.shape[-1:]

    def note(module: Any, inputs: tuple[Any, ...]) -> None:
        if inputs and getattr(getattr(module, "weight", None), "shape", None) == width:
            norms.append((module, inputs[0].std()))

    every = (module for module in model.modules() if "Norm" in type(module).__name__)
    hooks = [module.register_forward_pre_hook(note) for module in every]
    ids = torch.randint(SPECIAL_TOKENS, VOCABULARY, (1, 12))
    logits = model(input_ids=ids, use_cache=False).logits[..., :VOCABULARY]
    for hook in hooks:
        hook.remove()
    return logits, norms
