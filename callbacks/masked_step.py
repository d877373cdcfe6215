"""The masks' part in a step: show the dense gradients, mask them, and mask the weights after the update."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_interventions.sparsity.bits import zero_outside
from lightning_interventions.sparsity.masks import MaskedParameter, weights


class MaskedStep:
    """Keeps a model's inactive weights at zero through one fit."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], held: dict[str, Tensor]) -> None:
        self.weights = weights(model)
        self._held = held
        self._held_from: dict[str, Tensor] = {}
        self._hooks: dict[Optimizer, RemovableHandle] = {}
        for optimizer in optimizers:
            self.watch(optimizer)
        self.enforce()

    def watch(self, optimizer: Optimizer) -> None:
        # Wrappers such as Lookahead often lack torch's hooks; `after_batch` covers their weights.
        if optimizer not in self._hooks and hasattr(optimizer, "_optimizer_step_post_hooks"):
            self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_update)

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def enforce(self) -> None:
        """Move the masks to wherever their weights now are, and apply them."""
        for weight in self.weights:
            weight.set_mask(weight.mask)
            weight.enforce()

    def of(self, optimizer: Optimizer) -> list[MaskedParameter]:
        owned = _owned_by([optimizer])
        return [weight for weight in self.weights if id(weight.parameter) in owned]

    def mask_gradients(self, chosen: Iterable[MaskedParameter]) -> None:
        for weight in chosen:
            if (mask := weight.mask) is not None:
                for tensor in (weight.parameter, *weight.feedback_weights):
                    if tensor.grad is not None:
                        zero_outside(tensor.grad, mask)

    def hold_inactive_gradients(self) -> None:
        """Set aside what masking is about to remove from the gradients, for scores that need it.

        Under manual optimisation the user clips before any optimizer hook runs, so each backward is masked.
        """
        for weight in self.weights:
            if (mask := weight.mask) is not None and (gradient := weight.parameter.grad) is not None:
                inactive = gradient.detach().to_dense().masked_fill(mask, 0)
                # A new gradient tensor means that `zero_grad` discarded the last one.
                if weight.name in self._held and self._held_from.get(weight.name, gradient) is gradient:
                    inactive += self._held[weight.name].to(inactive.device)
                self._held[weight.name], self._held_from[weight.name] = inactive, gradient

    def dense_gradients(self, optimizer: Optimizer, scaler: Any) -> dict[str, Tensor]:
        """The unscaled gradients of `optimizer`'s weights, at inactive positions too."""
        scale = scaler.get_scale() if scaler is not None else 1.0
        # Lightning leaves the unscaling to a fused optimizer.
        still_scaled = scale != 1 and getattr(optimizer, "_step_supports_amp_scaling", False)
        gradients = {}
        for weight in self.of(optimizer):
            if (own := weight.parameter.grad) is not None:
                gradient = own.detach().to_dense() / scale if still_scaled else own.detach().to_dense()
                if weight.name in self._held and self._held_from.get(weight.name, own) is own:
                    gradient = gradient + self._held[weight.name].to(own.device) / scale
                gradients[weight.name] = gradient
        return gradients

    def before_update(self, optimizer: Optimizer) -> None:
        self.watch(optimizer)
        chosen = self.of(optimizer)
        self.mask_gradients(chosen)
        for weight in chosen if self._held else ():
            self._held.pop(weight.name, None)
            self._held_from.pop(weight.name, None)

    def after_batch(self) -> None:
        """Mask the weights that no watched optimizer updates: other code may have changed them."""
        owned = _owned_by(self._hooks)
        for weight in self.weights:
            if id(weight.parameter) not in owned:
                weight.enforce()

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        for weight in self.of(optimizer):
            weight.enforce()


def lift_stale_masks(model: nn.Module) -> None:
    """Lift the masks whose weights have since been loaded or trained densely, rather than zero those."""
    stale = [weight for weight in weights(model) if weight.stale]
    for weight in stale:
        weight.set_mask(None)
    if stale:
        warnings.warn(
            f"{stale[0].name} is no longer zero outside its mask, which is lifted ({len(stale)} in all). "
            "To keep masks over new weights, call set_masks(model, masks(model)) before fitting.",
            stacklevel=1,
        )


def _owned_by(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
