"""One epoch after another. Each depends only on the state and its number, so a run can resume."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdual
from crosscheck.train.checkpoint import under
from crosscheck.train.data import Examples, draw_epoch, shifted, steps_per_epoch
from crosscheck.train.distributed import World
from crosscheck.train.recipe import Recipe
from fastdual.graph import class_scores
from fastdual.importers import BATCH_NORMS, only_output
from fastdual.regions import Region
from fastdual.training import evaluating, logits_of_run

WARM_UP = 0.05  # the share of the run over which the rate rises
BETAS = 0.9, 0.99


class Diverged(ArithmeticError):
    """The loss, the gradient or a weight became NaN or infinite."""


class Losses(nn.Module):
    """The loss of each example. DistributedDataParallel wraps this, and so sees every method."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def forward(self, x: Tensor, y: Tensor, method: str, eps: float) -> Tensor:
        if method == "standard" or eps == 0:
            logits = logits_of_run(lambda: only_output(self.model(x)))
            return F.cross_entropy(class_scores(logits), y, reduction="none")
        return robust_losses(self.model, ball(self.recipe, x, eps), y, method, self.recipe)


def robust_losses(
    model: nn.Module, region: Region, y: Tensor, method: str, recipe: Recipe
) -> Tensor:
    return fastdual.robust_loss(
        model,
        region,
        y,
        recipe.alpha,
        method=method,
        clean_weight=recipe.clean_weight,
        attack_weight=recipe.attack_weight,
        combine=recipe.combine,
        attack_steps=recipe.attack_steps,
        reduction="none",
    )


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Adam's averages for an unused weight decay to denormal numbers, on which a CPU is slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        examples: Examples,
        world: World,
        losses: nn.Module | None = None,
    ) -> None:
        """`losses` stands in for `Losses`, where the regions are not balls."""
        each = min(recipe.batch_size, recipe.epoch_size or len(examples)) // world.size
        if each < 1:
            raise ValueError(f"a batch is too small for {world.size} processes; raise --batch-size")
        if each < 2 and recipe.batch_norm and not recipe.freeze_batch_norm:
            raise ValueError("--batch-norm needs two examples in each process; raise --batch-size")
        norms = [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
        self._frozen = norms if recipe.freeze_batch_norm else []
        if recipe.freeze_batch_norm and not norms:
            raise ValueError("--freeze-batch-norm needs a model with BatchNorm, or --batch-norm")
        self.model, self.recipe, self.examples, self.world = model, recipe, examples, world
        self.steps = steps_per_epoch(recipe, len(examples))
        self.weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), betas=BETAS, weight_decay=recipe.weight_decay, fused=True
        )
        # 1 − exp(−loss) when each example was last seen, which is about the size of its gradient.
        self.difficulty = torch.ones(len(examples))
        unused_weights = world.size > 1 and self._has_unused_weights()
        self._losses = world.wrap(losses or Losses(model, recipe), unused_weights)

    @_without_denormals()
    def run_epoch(self, epoch: int, advance: Callable[[int], None]) -> float:
        """Train epoch 1, 2, and so on, and return its mean loss. Raises `Diverged`."""
        recipe, world = self.recipe, self.world
        draws = torch.Generator().manual_seed(_seed(recipe.seed, epoch, 0))
        torch.manual_seed(_seed(recipe.seed, epoch, 1 + world.rank))  # for dropout and attacks
        seen = torch.zeros(2, len(self.examples))  # each example's summed difficulty, and its draws
        total = 0.0
        self.model.train()
        for norm in self._frozen:
            norm.eval()
        for step, (chosen, weights) in enumerate(self.batches(draws)):
            batch = self.examples[chosen]
            done = epoch - 1 + (step + 0.5) / self.steps  # in epochs
            x = shifted(batch.x, recipe.shift, draws) if recipe.shift else batch.x
            x, y, weights = (t[world.shard].to(world.device) for t in (x, batch.y, weights))
            losses = self._losses(x, y, recipe.method_in(epoch), self.eps_at(done))
            # DistributedDataParallel takes the mean of the processes' gradients.
            loss = losses @ weights * world.size / len(chosen)
            total += self._descend(loss, done, f"step {step + 1} of epoch {epoch}")
            difficulty = -torch.expm1(-losses.detach().cpu())
            seen.index_add_(1, chosen[world.shard], torch.stack([difficulty, torch.ones(len(y))]))
            advance(1)
        summed, counts = world.all_reduce(seen)
        self.difficulty = torch.where(counts > 0, summed / counts, self.difficulty)
        world.broadcast_buffers(self.model)
        return total / self.steps

    def batches(self, draws: torch.Generator) -> list[tuple[Tensor, Tensor]]:
        """For each step of an epoch, its examples and the weights of their losses."""
        order, weights = draw_epoch(self.recipe, self.difficulty, draws)
        return [*zip(order.tensor_split(self.steps), weights.tensor_split(self.steps), strict=True)]

    def eps_at(self, epochs_done: float) -> float:
        if self.recipe.method == "standard":
            return 0.0
        return self.recipe.train_eps * fastdual.ramp(epochs_done, *self.recipe.ramp)

    def state(self) -> dict[str, Tensor]:
        state = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, weight in self.weights.items():
            moments = self.optimizer.state.get(weight, {})
            state |= {f"optimizer.{name}.{key}": tensor for key, tensor in moments.items()}
        return state | {"difficulty": self.difficulty}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(under("model.", state))
        moments = {i: under(f"optimizer.{name}.", state) for i, name in enumerate(self.weights)}
        kept = {i: tensors for i, tensors in moments.items() if tensors}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": kept})
        self.difficulty = state["difficulty"]

    def _has_unused_weights(self) -> bool:
        with evaluating(self.model):
            outputs = only_output(self.model(self.examples.x[:1].to(self.world.device, copy=True)))
        weights = list(self.weights.values())
        gradients = torch.autograd.grad(outputs.sum(), weights, allow_unused=True)
        return any(gradient is None for gradient in gradients)

    def _descend(self, loss: Tensor, epochs_done: float, where: str) -> float:
        share = epochs_done / self.recipe.epochs
        (group,) = self.optimizer.param_groups
        group["lr"] = self.recipe.rate * min(
            share / WARM_UP, 1, (1 - share) / self.recipe.cool_down
        )
        self.optimizer.zero_grad()
        loss.backward()
        for weight in self.weights.values() if self.recipe.l1 else ():
            if weight.dim() > 1 and weight.grad is not None:  # not biases or the gains of norms
                weight.grad.add_(weight.detach().sign(), alpha=self.recipe.l1)
        # All that is tested here is the same in every process, so they stop together.
        mean = self.world.all_reduce(loss.detach()) / self.world.size
        _require_finite(mean, "the loss", where)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.recipe.max_gradient)
        _require_finite(norm, "the gradient", where)
        self.optimizer.step()
        _require_finite(nn.utils.get_total_norm(self.weights.values()), "a weight", where)
        return mean.item()


def ball(recipe: Recipe, x: Tensor, eps: float) -> fastdual.Ball:
    return fastdual.Ball(x, eps, float(recipe.norm), recipe.clip)


def _require_finite(value: Tensor, name: str, where: str) -> None:
    if not value.isfinite():
        raise Diverged(f"{name} became {'NaN' if value.isnan() else 'infinite'} in {where}")


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
