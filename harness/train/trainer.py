"""One rank of the trainer. With several, each is handed the whole batch and takes its share."""

import hashlib
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from harness.algorithms.batch import Row
from harness.algorithms.losses import LOSSES, kl
from harness.config.schema import Config
from harness.errors import UsageError, describe
from harness.models.loading import choose_device, choose_dtype, enable_trees, load_model
from harness.state import Branch
from harness.train.packing import Tree, pack, plan
from harness.train.scorer import Scorer

log = logging.getLogger(__name__)

_FILLER = Row(Branch([0, 0], [0, 1], [0, 0], [0, 0]), advantage=0.0, temperature=1.0)
_SUMS = ("loss", "entropy", "clipped_fraction", "logprob_drift", "kl", "gap", "current_tokens")


class Trainer:
    def __init__(self, args: Config) -> None:
        self.args, self.config = args, args.trainer
        self.version = 0
        self.device = choose_device(args)
        self.dtype = choose_dtype(args, self.device)
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.budget = self.config.micro_batch_tokens or (16_384 if self.device.type == "cuda" else 768)

        self.model = load_model(args.model, torch.float32)
        self.shares_prefixes = self.config.prefix_tree
        if self.shares_prefixes and (reason := enable_trees(self.model)):
            log.warning("training row by row, without a prefix tree, as %s", reason)
            self.shares_prefixes = False
        self.adapts = self._base_of_adapter() if self.config.lora.rank else None
        self.lora = self._add_lora() if self.config.lora.rank else None
        self.scorer = self._place(Scorer(self.model, self.device))
        self._reference = None
        if self.config.kl_coef and not self.lora:
            frozen = load_model(args.model, torch.float32).requires_grad_(False)
            if self.shares_prefixes:
                enable_trees(frozen)
            self._reference = self._place(Scorer(frozen, self.device))
        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.trainable.values(),
            lr=self.config.lr,
            betas=self.config.betas,
            weight_decay=self.config.weight_decay,
            fused=True,
        )

    def _base_of_adapter(self) -> dict[str, Any]:
        """What gives an adapter its meaning, so that a resume can refuse another."""
        heads = torch.cat([parameter.detach().flatten()[:4096] for parameter in self.model.parameters()])
        return {"base": hashlib.sha256(heads.numpy().data).hexdigest(), "alpha": self.config.lora.alpha}

    def _add_lora(self) -> Any:
        import peft

        lora = self.config.lora
        torch.manual_seed(self.args.seed)  # Every rank must start from the same adapter.
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.target_modules or "all-linear",
            task_type="CAUSAL_LM",
        )
        try:
            return peft.get_peft_model(self.model, config).eval()  # Changes self.model in place.
        except ValueError as error:
            raise UsageError(f"trainer.lora: {describe(error)}") from None

    def _place(self, scorer: Scorer) -> Scorer:
        if self.ranks == 1:
            return scorer.to(self.device)
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh(self.device.type, (self.ranks,))
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in scorer.blocks():
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(scorer, mesh=mesh, mp_policy=policy)
        return scorer

    def step(self, rows: list[Row]) -> dict[str, float]:
        """One update. If the loss or the gradient is not finite there is none, and `train/skipped` is 1."""
        report = self.backward(rows)
        norm = torch.nn.utils.clip_grad_norm_(self.trainable.values(), self.config.max_grad_norm)
        report["train/grad_norm"] = float(whole(norm))
        # The loss too: a clamp turns a NaN's gradient into 0.
        report["train/skipped"] = int(not math.isfinite(report["train/grad_norm"] + report["train/loss"]))
        if not report["train/skipped"]:
            self.optimizer.step()
            self.version += 1
        self.optimizer.zero_grad()
        return report

    def backward(self, rows: list[Row]) -> dict[str, float]:
        """Accumulate the gradient of the mean loss over all ranks' trained tokens."""
        trained = sum(row.branch.loss_mask.tobytes().count(1) for row in rows)
        shares = plan(rows, self.budget, self.ranks, share=self.shares_prefixes)
        mine = shares[self.rank]
        sums = torch.zeros(len(_SUMS), dtype=torch.float64, device=self.device)
        # Each pass is a collective, so a rank with fewer micro-batches makes passes of no weight.
        for index in range(max(map(len, shares))):
            real = index < len(mine)
            loss, figures = self._loss(pack(mine[index] if real else [_FILLER]))
            (loss * (real * self.ranks / trained)).backward()  # FSDP divides by the ranks.
            sums += figures * real
        if self.ranks > 1:
            dist.all_reduce(sums)
        total = dict(zip(_SUMS, sums.tolist(), strict=True))
        report = {f"train/{name}": total[name] / trained for name in _SUMS[: 5 if self.config.kl_coef else 4]}
        if total["current_tokens"]:
            report["train/logprob_gap"] = total["gap"] / total["current_tokens"]
        return report | {"train/tokens": trained}

    def _loss(self, tree: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        config = self.config
        old, advantages, rows, versions = (
            torch.from_numpy(values).to(self.device)
            for values in (tree.logprobs, tree.advantages, tree.rows, tree.versions)
        )
        self.scorer.recompute = config.activation_checkpointing or len(tree.tokens) > self.budget
        reference = None
        if config.kl_coef:
            with torch.no_grad(), self._starting_model() as scorer:
                reference, _ = self.score(tree, scorer)
        new, entropy = self.score(tree, self.scorer)
        losses, was_clipped = LOSSES[config.loss](new, old, advantages, rows, config.clip_low, config.clip_high)
        divergence = torch.zeros_like(new) if reference is None else kl(new, reference)
        losses = losses + config.kl_coef * divergence
        current, drift = versions == self.version, (new - old).abs()
        figures = (losses, entropy, was_clipped, drift, divergence, drift[current], current)
        return losses.sum(), torch.stack([values.detach().double().sum() for values in figures])

    def score(self, tree: Tree, scorer: Scorer) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return scorer(tree)

    @contextmanager
    def _starting_model(self) -> Iterator[Scorer]:
        if self._reference:
            yield self._reference
            return
        # By the layers' own switch: peft's context manager also changes which weights need gradients.
        layers = [module for module in self.model.modules() if hasattr(module, "lora_A")]
        for layer in layers:
            layer._disable_adapters = True
        try:
            yield self.scorer
        finally:
            for layer in layers:
                layer._disable_adapters = False


def whole(tensor: Any) -> torch.Tensor:
    """A sharded tensor gathered, which every rank must ask for together."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
