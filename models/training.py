"""The training loop and checkpoint format that every recipe shares."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save
from torch import Tensor, nn

from deploycc.ops import Stage
from deploycc.ops.base import Op
from deploycc.ops.torch_op import executed_by

Batch = TypeVar("Batch")
Model = TypeVar("Model", bound=nn.Module)

_WEIGHTED = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_WARMUP = 0.02  # share of the steps over which the learning rate rises
_DECAY = 0.7  # share of the steps over which it falls to zero
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value close to 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


@torch.no_grad()
def _muon_step(velocities: Mapping[Tensor, Tensor], rate: float) -> None:
    """One Muon update (orthogonalised momentum) of each weight, scaled to share AdamW's learning rate.

    `torch.optim.Muon` takes no convolution kernels and iterates in BF16, which most CPUs emulate.
    """
    for weight, velocity in velocities.items():
        if weight.grad is None:
            continue
        velocity.lerp_(weight.grad, 1 - _MOMENTUM)
        update = _orthogonalise(weight.grad.lerp(velocity, _MOMENTUM).flatten(1))
        weight.mul_(1 - rate * _WEIGHT_DECAY)
        weight.sub_(update.reshape(weight.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5)


def _differentiable(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The operator that ops export as has no gradient, so training calls their PyTorch form, and skips stages."""
    return [*inputs] if isinstance(op, Stage) else op.reference(*inputs)


def save_checkpoint(model: nn.Module, path: Path) -> None:
    """Write the state dict atomically as safetensors, with convolution and linear weights in FP16."""
    halved = {id(module.weight) for module in model.modules() if isinstance(module, _WEIGHTED)}
    tensors = {
        name: (tensor.half() if id(tensor) in halved else tensor).detach().contiguous()
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"{name} is not finite as {tensor.dtype}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(save(tensors))
    partial.replace(path)


def train(
    model: Model,
    losses: Callable[[Model, Batch], Mapping[str, Tensor]],
    batches: Callable[[int], Batch],
    steps: int,
    checkpoint: Path,
    *,
    learning_rate: float = 3e-3,
    frozen_norm: float = 0.1,
    report_every: int = 250,
) -> None:
    """Minimise the sum of `losses(model, batches(step))` over `steps` steps.

    `frozen_norm` is the share of the steps, at the end, that use BatchNorm's running statistics.
    Mean losses are printed and `checkpoint` is rewritten every `report_every` steps and at the end.
    """
    # Muon moves the hidden weights. AdamW takes norms, biases and the thin layers at either end of the
    # network, whose rows (classes, box coordinates) should not be forced to move equally.
    velocities: dict[Tensor, Tensor] = {
        module.weight: torch.zeros_like(module.weight)
        for module in model.modules()
        if isinstance(module, _WEIGHTED) and min(module.weight.shape[:2]) >= 32
    }
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in velocities], weight_decay=0, fused=True)
    totals: defaultdict[str, float] = defaultdict(float)
    started, reported = time.monotonic(), 0
    model.train()
    for step in range(steps):
        if step == round(steps * (1 - frozen_norm)):
            # Small batches have noisy statistics; finish on the ones that inference will use.
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        with executed_by(_differentiable):
            terms = losses(model, batches(step))
        loss = torch.stack(list(terms.values())).sum()
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is not finite at step {step}: {dict(terms)}")
        model.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        rate = learning_rate * min(1, (step + 1) / (steps * _WARMUP), (steps - step) / (steps * _DECAY))
        adam.param_groups[0]["lr"] = rate
        adam.step()
        _muon_step(velocities, rate)

        for name, term in terms.items():
            totals[name] += term.item()
        done = step + 1
        if done % report_every == 0 or done == steps:
            means = "  ".join(f"{name} {total / (done - reported):.4f}" for name, total in totals.items())
            print(f"step {done}/{steps}  {time.monotonic() - started:.0f} s  {means}", flush=True)
            save_checkpoint(model, checkpoint)
            totals.clear()
            reported = done
    model.eval()
