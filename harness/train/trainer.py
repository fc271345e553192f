"""One rank's model and optimizer. With several ranks, each is handed the whole batch and takes its share."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Row
from harness.algorithms.losses import Tokens
from harness.config.schema import Config
from harness.errors import UsageError, describe
from harness.models.hardware import Hardware
from harness.models.loading import enable_trees, load_model
from harness.state import Metrics
from harness.train.packing import Tree, filler, pack, plan
from harness.train.scorer import Scorer
from harness.train.sharding import MAIN, shard

log = logging.getLogger(__name__)

MICRO_BATCH_TOKENS = {"cpu": 768, "cuda": 16_384}


class Trainer:
    def __init__(self, args: Config, hardware: Hardware) -> None:
        self.args = args
        self.device = torch.device(hardware.device)
        self.dtype: torch.dtype = getattr(torch, hardware.dtype)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._config = config = args.trainer
        self._algorithm = Algorithm(args)
        self.budget = config.micro_batch_tokens or MICRO_BATCH_TOKENS[hardware.device]

        self.model = load_model(args.model, torch.float32)
        self.shares_prefixes = config.prefix_tree
        if self.shares_prefixes and (reason := enable_trees(self.model)):
            log.warning("training row by row, without a prefix tree, as %s", reason)
            self.shares_prefixes = False
        self.adapts = self._base_of_adapter() if config.lora.rank else None
        self.lora = self._add_lora() if config.lora.rank else None
        self.scorer = self._place(self.model)
        # With an adapter, the starting model is this one with the adapter switched off.
        self._reference = self._load_reference() if self._algorithm.needs_reference and not self.lora else None

        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.trainable.values(), lr=config.lr, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def _base_of_adapter(self) -> dict[str, str | float]:
        """What gives an adapter its meaning, so that a resume can refuse another."""
        heads = torch.cat([parameter.detach().flatten()[:4096] for parameter in self.model.parameters()])
        return {"base": hashlib.sha256(heads.numpy().data).hexdigest(), "alpha": self._config.lora.alpha}

    def _add_lora(self) -> PreTrainedModel:
        import peft

        lora = self._config.lora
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

    def _load_reference(self) -> Scorer:
        frozen = load_model(self.args.model, torch.float32).requires_grad_(False)
        if self.shares_prefixes:
            enable_trees(frozen)
        return self._place(frozen)

    def _place(self, model: PreTrainedModel) -> Scorer:
        scorer = Scorer(model, self.device)
        if self.ranks == 1:
            return scorer.to(self.device)
        shard(scorer, self.device, self.dtype)
        return scorer

    def backward(self, rows: list[Row], version: int) -> Metrics:
        """The gradient of the mean loss over all ranks' trained tokens. No weight changes until `update`.

        `version` is that of the weights, by which the tokens that they sampled are known.
        """
        trained = sum(row.branch.loss_mask.tobytes().count(1) for row in rows)
        shares = plan(rows, self.budget, self.ranks, share=self.shares_prefixes)
        mine = shares[self.rank]
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=self.device))
        # Each pass is a collective, so a rank with fewer micro-batches makes passes of no weight.
        for index in range(max(map(len, shares))):
            is_real = index < len(mine)
            per_token = self._forward(pack(mine[index] if is_real else filler(rows[0])), version)
            weight = self.ranks / trained if is_real else 0.0  # FSDP divides by the ranks.
            (per_token["loss"].sum() * weight).backward()
            for name, values in per_token.items():
                sums[name] += values.detach().double().sum() * is_real
        return self._means(sums, trained)

    def _forward(self, tree: Tree, version: int) -> dict[str, torch.Tensor]:
        """The loss and the other figures of each trained token."""
        self.scorer.recompute = self._config.activation_checkpointing or len(tree.tokens) > self.budget
        reference_logprobs = None
        if self._algorithm.needs_reference:
            with torch.no_grad(), self._starting_model() as scorer:
                reference_logprobs, _ = self.score(tree, scorer)
        logprobs, entropy = self.score(tree, self.scorer)
        tokens = Tokens(
            logprobs=logprobs,
            sampled_logprobs=self._tensor(tree.sampled_logprobs),
            reference_logprobs=reference_logprobs,
            entropy=entropy,
            rows=self._tensor(tree.rows),
            streams={name: self._tensor(values) for name, values in tree.streams.items()},
        )
        losses = self._algorithm.loss(tokens)
        drift = (logprobs - tokens.sampled_logprobs).abs()
        is_current = self._tensor(tree.versions == version)
        return {
            "loss": losses.values,
            "entropy": entropy,
            **losses.metrics,
            "logprob_drift": drift,
            "logprob_gap": drift[is_current],
            "current_tokens": is_current,
        }

    def _means(self, sums: dict[str, torch.Tensor], trained: int) -> Metrics:
        stacked = torch.stack(list(sums.values()))
        if self.ranks > 1:
            dist.all_reduce(stacked)
        totals = dict(zip(sums, stacked.tolist(), strict=True))
        gap = totals.pop("logprob_gap")
        current_tokens = totals.pop("current_tokens")
        metrics = {f"train/{name}": total / trained for name, total in totals.items()}
        if current_tokens:
            metrics["train/logprob_gap"] = gap / current_tokens
        return metrics | {"train/tokens": trained}

    def clip_gradient(self) -> float:
        """Returns its norm before clipping."""
        return float(MAIN.whole(torch.nn.utils.clip_grad_norm_(self.trainable.values(), self._config.max_grad_norm)))

    def update(self) -> None:
        self.optimizer.step()
        self.discard_gradient()

    def discard_gradient(self) -> None:
        self.optimizer.zero_grad()

    def score(self, tree: Tree, scorer: Scorer) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return scorer(tree)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device)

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
