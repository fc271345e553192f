"""One rank's model and optimizer. With several ranks, each is handed the whole batch and takes its share."""

import time
from collections import defaultdict
from contextlib import nullcontext

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Row
from harness.algorithms.losses import Tokens
from harness.config.schema import Config
from harness.folding import trained_count
from harness.models.hardware import Hardware
from harness.models.loading import load_model, replace_parameters
from harness.state import Metrics
from harness.train.architecture import choose_packing
from harness.train.lora import Adapter, hash_of_base, plain_name
from harness.train.packing import Packing, Tree, filler, pack, plan
from harness.train.scorer import Scorer
from harness.train.sharding import MAIN, shard
from harness.train.speed import FlopCounter, peak_flops

MICRO_BATCH_TOKENS = {"cpu": 768, "cuda": 16_384}

ENGINE_ROUNDING = 1e-4
"""An engine's last digits depend on which requests it happened to batch. Within this, a current token's ratio is 1,
so that the weights do not depend on timing."""


class Trainer:
    def __init__(self, args: Config, hardware: Hardware) -> None:
        self.args = args
        self.device = torch.device(hardware.device)
        self.dtype_name = hardware.dtype
        self.dtype: torch.dtype = getattr(torch, hardware.dtype)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._config = config = args.trainer
        self._algorithm = Algorithm(args)
        self.budget = config.micro_batch_tokens or MICRO_BATCH_TOKENS[hardware.device]
        self._mesh = self._make_mesh() if self.ranks > 1 else None

        self.packing = self._choose_packing()
        self.model = self._load()
        self.adapts = {"base": self._hash_of_base(), "alpha": config.lora.alpha} if config.lora.rank else None
        """What gives an adapter its meaning."""
        self.scorer, self.adapter = self._place(self.model, adapted=bool(config.lora.rank))
        # With an adapter, the starting model is this one with the adapter switched off.
        self.reference = self.scorer
        if self._algorithm.needs_reference and not self.adapter:
            self.reference, _ = self._place(self._load().requires_grad_(False), adapted=False)
        self._flop_counter = FlopCounter(self.model)

        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.trainable.values(), lr=config.lr, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def _make_mesh(self) -> dist.DeviceMesh:
        return dist.init_device_mesh(self.device.type, (self.ranks,))

    def _choose_packing(self) -> Packing:
        return choose_packing(self.args, self.device)

    def _load(self) -> PreTrainedModel:
        model = load_model(self.args.model, torch.float32, self._mesh)
        return model if self._mesh else model.to(self.device)

    def _hash_of_base(self) -> str:
        return hash_of_base(self.model)

    def _place(self, model: PreTrainedModel, *, adapted: bool) -> tuple[Scorer, Adapter | None]:
        """peft and FSDP take only whole parameters, so they get empty ones, and the loaded shards go in afterwards."""
        loaded = dict(model.named_parameters(remove_duplicate=False))
        if self._mesh:  # peft makes an adapter where its base is, so not yet on the meta device.
            replace_parameters(model, lambda parameter: torch.zeros(()).expand(parameter.shape))
        base = set(model.parameters())
        adapter = Adapter(model, self.args) if adapted else None
        scorer = Scorer(model, self.device, self.packing, self._config)
        if not self._mesh:
            return scorer, adapter
        replace_parameters(model, lambda p: torch.empty(p.shape, device="meta") if p in base else p)
        shard(scorer, scorer.blocks(), self._mesh, self.dtype)
        shards = {
            name: loaded[plain_name(name)] for name, p in model.named_parameters(remove_duplicate=False) if p.is_meta
        }
        model.load_state_dict(shards, strict=False, assign=True)
        return scorer, adapter

    def backward(self, rows: list[Row], version: int) -> Metrics:
        """The gradient of the mean loss over all ranks' trained tokens. No weight changes until `update`.

        `version` is that of the weights, by which the tokens that they sampled are known.
        """
        self._started = time.monotonic()
        trained = sum(trained_count(row.branch) for row in rows)
        shares = plan(rows, self.budget, self.ranks, self.packing)
        mine = shares[self.rank]
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=self.device))
        # Each pass is a collective, so a rank with fewer micro-batches makes passes of no weight.
        for index in range(max(map(len, shares))):
            is_real = index < len(mine)
            tree = pack(mine[index] if is_real else filler(rows[0]), self.packing)
            recompute = self._config.activation_checkpointing or len(tree.tokens) > self.budget
            per_token = self.forward(tree, version, recompute=recompute)
            weight = self.ranks / trained if is_real else 0.0  # FSDP divides by the ranks.
            (per_token["loss"].sum() * weight).backward()
            for name, values in per_token.items():
                sums[name] += values.detach().double().sum() * is_real
            sums["computed_tokens"] += len(tree.tokens) * is_real
            sums["flops"] += self._flop_counter.of(tree) * is_real
        return self._means(sums, trained)

    def forward(self, tree: Tree, version: int, *, recompute: bool) -> dict[str, torch.Tensor]:
        """The loss and the other figures of each trained token."""
        self.scorer.recompute = recompute
        reference_logprobs = None
        if self._algorithm.needs_reference:
            with torch.no_grad(), self.adapter.switched_off() if self.adapter else nullcontext():
                reference_logprobs, _ = self.score(tree, self.reference)
        logprobs, entropy = self.score(tree, self.scorer)
        tensor = self.scorer.tensor
        sampled = tensor(tree.sampled_logprobs)
        drift = (logprobs - sampled).abs()
        is_current = tensor(tree.versions == version)
        tokens = Tokens(
            logprobs=logprobs,
            sampled_logprobs=torch.where(is_current & (drift < ENGINE_ROUNDING), logprobs.detach(), sampled),
            reference_logprobs=reference_logprobs,
            entropy=entropy,
            rows=tensor(tree.rows),
            streams={name: tensor(values) for name, values in tree.streams.items()},
        )
        losses = self._algorithm.loss(tokens)
        return {
            "loss": losses.values,
            "entropy": entropy,
            **losses.metrics,
            "logprob_drift": drift,
            "logprob_gap": torch.where(is_current, drift, 0),
            "current_tokens": is_current,
        }

    def _means(self, sums: dict[str, torch.Tensor], trained: int) -> Metrics:
        stacked = torch.stack(list(sums.values()))
        if self.ranks > 1:
            dist.all_reduce(stacked)
        totals = dict(zip(sums, stacked.tolist(), strict=True))
        self._computed_tokens = totals.pop("computed_tokens")
        self._flops = totals.pop("flops")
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

    def speed(self) -> Metrics:
        """Of all ranks together, since `backward` began."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.monotonic() - self._started
        metrics = {"train/tokens_per_s": self._computed_tokens / seconds}
        if self.dtype == torch.bfloat16 and (peak := peak_flops(self.device)):
            metrics["train/mfu"] = self._flops / (seconds * self.ranks * peak)
        return metrics

    def score(self, tree: Tree, scorer: Scorer) -> tuple[torch.Tensor, torch.Tensor]:
        # A cached cast would be a second copy of the model, and would sum its uses' gradients in bfloat16.
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            return scorer(tree)
