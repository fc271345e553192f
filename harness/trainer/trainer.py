"""One rank's model and optimizer. It is handed its share of each update's rows."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from harness.algorithms.algorithm import algorithm_of
from harness.algorithms.losses import Tokens
from harness.algorithms.streams import TEACHER_LOGPROBS
from harness.algorithms.turn_ends import turn_ends
from harness.config.schema import Config, TrainerConfig
from harness.hardware.devices import Hardware
from harness.models.head import use_float32_logits
from harness.models.loading import load_model, replace_parameters
from harness.models.rope import rope_overrides
from harness.models.vision.tower import tower_of
from harness.state import SAMPLING_MASK_LOGPROB, Metrics
from harness.trainer.architecture import choose_packing
from harness.trainer.degrees import Degrees, check_degrees
from harness.trainer.expert_parallel import divide_experts
from harness.trainer.gap_limit import DRIFT, GAP
from harness.trainer.gradient_check import GradientCheck
from harness.trainer.lora import Adapter, hash_of_base, plain_name
from harness.trainer.mesh import Mesh
from harness.trainer.optimizer import Optimizer
from harness.trainer.packing import Packing, Tree, pack
from harness.trainer.planner import Planner, Share
from harness.trainer.scorer import Scorer, Scores
from harness.trainer.sharding import reshard, shard, sharded_like
from harness.trainer.speed import flop_counter, peak_flops
from harness.trainer.tally import Tally

MICRO_BATCH_TOKENS = {"cpu": 768, "cuda": 16_384}

ENGINE_ROUNDING = 1e-4
"""An engine's last digits depend on which requests it happened to batch. Within this, a current token's ratio is 1,
so that the weights do not depend on timing."""


class Trainer:
    """A trainer computes one rank's gradients and updates its weights."""

    def __init__(self, args: Config, hardware: Hardware) -> None:
        hardware.forbid_tf32()
        self.args = args
        self.device = torch.device(hardware.device)
        self.dtype_name = hardware.dtype
        self.dtype: torch.dtype = getattr(torch, hardware.dtype)
        self._config = config = args.trainer
        self._algorithm = algorithm_of(args)
        degrees = Degrees.of(args, dist.get_world_size() if dist.is_initialized() else 1)
        check_degrees(args, degrees)
        self.mesh = self._make_mesh(degrees)
        self.budget = (config.micro_batch_tokens or MICRO_BATCH_TOKENS[hardware.device]) * degrees.context

        self.packing = self._choose_packing()
        self.model = self._load(args.model, torch.float32, rope_overrides(args))
        self.adapts = {"base": self._hash_of_base(), "alpha": config.lora.alpha} if config.lora.rank else None
        """What gives an adapter its meaning."""
        self.scorer, self.adapter = self._place(self.model, args.model, config, adapted=bool(config.lora.rank))
        # With an adapter, the starting model is this one with the adapter switched off.
        self.reference = self.scorer
        if self._algorithm.needs_reference and not self.adapter:
            self.reference = self._frozen(args.model, torch.float32, rope_overrides(args), config)
        self.teacher = self._frozen(args.teacher.model, self.dtype, {}, TrainerConfig()) if args.teacher.model else None
        if args.teacher.is_set:
            for scorer in filter(None, (self.scorer, self.teacher)):
                scorer.turn_ends = torch.tensor(turn_ends(args), dtype=torch.long, device=self.device)
        self._flop_counter = flop_counter(self.model)

        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(self.trainable, config)
        self._gradient_check = GradientCheck(self.model, self.scorer.tower)
        self._step_tally = Tally()
        self._start_logprobs: deque[list[Tensor]] = deque()
        """For each update of the step that is still to come, by micro-batch. The first needs none."""
        self._later_gaps = Tally()
        """How far the engine's logprobs are from those."""

    @property
    def planner(self) -> Planner:
        return Planner(self.budget, self.mesh.degrees, self.packing, self._flop_counter)

    def _make_mesh(self, degrees: Degrees) -> Mesh:
        return Mesh(self.device.type, degrees)

    def _choose_packing(self) -> Packing:
        return choose_packing(self.args, self.device)

    def _load(self, name: str, dtype: torch.dtype, overrides: dict[str, Any]) -> PreTrainedModel:
        model = load_model(name, dtype, self.mesh.weights, vision=self.args.vision, overrides=overrides)
        return model if self.mesh.weights else model.to(self.device)

    def _frozen(self, name: str, dtype: torch.dtype, overrides: dict[str, Any], config: TrainerConfig) -> Scorer:
        return self._place(self._load(name, dtype, overrides).requires_grad_(False), name, config, adapted=False)[0]

    def _hash_of_base(self) -> str:
        return hash_of_base(self.model)

    def _place(
        self, model: PreTrainedModel, name: str, config: TrainerConfig, *, adapted: bool
    ) -> tuple[Scorer, Adapter | None]:
        """peft and FSDP take only whole parameters, so they get empty ones, and the loaded shards go in afterwards."""
        if self.args.float32_logits:
            use_float32_logits(model)
        loaded = dict(model.named_parameters(remove_duplicate=False))
        if self.mesh.weights:  # peft makes an adapter where its base is, so not yet on the meta device.
            replace_parameters(model, lambda parameter: torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
        base = set(model.parameters())
        tower = tower_of(model, name, self.args.vision)
        tower_modules = tower.modules if tower else []
        for module in () if self.args.vision.train else tower_modules:
            module.requires_grad_(False)
        adapter = Adapter(model, self.args, tower_modules) if adapted else None
        scorer = Scorer(model, tower, self.device, self.packing, config, self.mesh.context)
        if not self.mesh.weights:
            return scorer, adapter
        replace_parameters(model, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta") if p in base else p)
        divided = self.mesh.experts if config.expert_parallel > 1 else None  # A teacher's experts stay together.
        experts = divide_experts(model, divided, adapter, self.dtype) if divided else []
        shard(scorer, scorer.blocks(), experts, self.mesh, self.dtype)
        empty = {key: p for key, p in model.named_parameters(remove_duplicate=False) if p.is_meta}
        shards = {key: sharded_like(p, loaded.pop(plain_name(key))) for key, p in empty.items()}
        model.load_state_dict(shards, strict=False, assign=True)
        return scorer, adapter

    def begin_step(self, lr: float, later_updates: list[Share], version: int) -> None:
        """`later_updates` are the shares of each update but the first, which are scored before any weight changes."""
        self._started = time.monotonic()
        self._step_tally = Tally()
        self.optimizer.lr = lr
        self._later_gaps = Tally()
        self._start_logprobs = deque([[], *(self._compared(each, version, self._later_gaps) for each in later_updates)])

    def step_gaps(self) -> Metrics:
        """Returns the logprob gap and drift of all the step's rows. Call it after the step's first `backward`."""
        tally = self._later_gaps.over_ranks(self.mesh)
        tally.add_all(self._step_tally)
        return {name: mean for name, mean in tally.means().items() if name in (GAP, DRIFT)}

    def _scored(self, share: Share) -> Iterator[tuple[Tree, Tensor]]:
        """This rank's trees and their logprobs, with no gradient."""
        for each in share:
            tree = pack(each.rows, self.packing)
            with torch.no_grad():
                logprobs = self.score(tree, self.scorer).logprobs
            if not each.is_filler:
                yield tree, logprobs
        reshard(self.scorer)

    def _compared(self, share: Share, version: int, tally: Tally) -> list[Tensor]:
        """Returns the logprobs of this rank's trees, and tallies their gap to the engine's."""
        found = []
        for tree, logprobs in self._scored(share):
            self._compare(tree, logprobs, version, tally)
            found.append(logprobs)
        return found

    def backward(self, share: Share, version: int) -> Metrics:
        """The gradient of one update's loss, over all ranks' tokens. No weight changes until `update`.

        `version` is that of the weights at the start of the step, by which the tokens that they sampled are known.
        """
        starts = iter(self._start_logprobs.popleft() if self._start_logprobs else ())
        tally = Tally()
        for each in share:
            tree = pack(each.rows, self.packing)
            self.scorer.recompute = self._config.activation_checkpointing or each.recompute
            tokens = self.forward(tree, version, next(starts, None), Tally() if each.is_filler else tally)
            if each.is_filler:
                (0 * tokens.logprobs).sum().backward()
                continue
            losses = self._algorithm.loss(tokens)
            weights = self.scorer.tensor(np.array(each.weights)[tree.rows])
            loss = (losses.values * weights).sum()
            (loss * self.mesh.loss_scale).backward()
            for name, values in {"entropy": tokens.entropy, **losses.metrics}.items():
                tally.add_each(name, values)
            tally.add("loss", loss.detach(), 0)
            tally.add("tokens", len(tree.targets), 0)
            tally.add("computed tokens", len(tree.tokens), 0)
            tally.add("model flops", each.flops, 0)
        self._gradient_check.after_backward()
        tally = tally.over_ranks(self.mesh)
        tally.add("loss", 0, 1)  # Its weights have made it a mean already.
        self._step_tally.add_all(tally)
        return _figures(tally)

    def forward(self, tree: Tree, version: int, start_logprobs: Tensor | None, tally: Tally) -> Tokens:
        """What the loss reads. `start_logprobs` are None while the step has changed no weight."""
        tensor = self.scorer.tensor
        streams = {name: tensor(values) for name, values in tree.streams.items()}
        reference_logprobs = None
        teacher_logprobs = streams.get(TEACHER_LOGPROBS)
        with torch.no_grad():
            if self._algorithm.needs_reference:
                with self.adapter.switched_off() if self.adapter else nullcontext():
                    reference_logprobs = self.score(tree, self.reference).logprobs
            if self.teacher:
                teacher_logprobs = self.score(tree, self.teacher).untempered
        scores = self.score(tree, self.scorer)
        start = scores.logprobs.detach() if start_logprobs is None else start_logprobs
        teacher_log_ratios = None
        if teacher_logprobs is not None and scores.untempered is not None:
            # Adam would make full steps of the rounding between a teacher and its equal.
            teacher_log_ratios = torch.nn.functional.hardshrink(teacher_logprobs - scores.untempered, ENGINE_ROUNDING)
        return Tokens(
            logprobs=scores.logprobs,
            sampled_logprobs=self._compare(tree, start, version, tally) if self._algorithm.was_sampled else start,
            start_logprobs=start,
            reference_logprobs=reference_logprobs,
            teacher_log_ratios=teacher_log_ratios,
            entropy=scores.entropy,
            rows=tensor(tree.rows),
            streams=streams,
        )

    def _compare(self, tree: Tree, logprobs: Tensor, version: int, tally: Tally) -> Tensor:
        """Tallies how far the engine's logprobs are from the trainer's, and returns them."""
        sampled = self.scorer.tensor(tree.sampled_logprobs - tree.streams.get(SAMPLING_MASK_LOGPROB, np.float32(0)))
        is_current = self.scorer.tensor(tree.versions == version)
        drift = (logprobs - sampled).abs()
        tally.add_each("logprob_drift", drift)
        tally.add("logprob_gap", torch.where(is_current, drift, 0).double().sum(), is_current.sum())
        return torch.where(is_current & (drift < ENGINE_ROUNDING), logprobs, sampled)

    def logprob_gap(self, share: Share, version: int) -> Metrics:
        """On rows that are not trained."""
        tally = Tally()
        self._compared(share, version, tally)
        return {name: mean for name, mean in tally.over_ranks(self.mesh).means().items() if name == GAP}

    def clip_gradient(self) -> float:
        """Returns its norm before clipping."""
        shards = list(self.optimizer.gradients().values())
        norm = self.mesh.norm(shards)
        scale = (self._config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        for each in shards:
            each.mul_(scale)
        return float(norm)

    def update(self) -> None:
        self.optimizer.step()
        self.discard_gradient()

    def discard_gradient(self) -> None:
        self.optimizer.zero_grad()

    def end_step(self, held_s: float = 0.0) -> Metrics:
        """Returns the figures of all ranks and updates together. `held_s` of its time went on no work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.monotonic() - self._started - held_s
        self._start_logprobs.clear()  # A step that was refused has not used them.
        tally = self._step_tally
        metrics = _figures(tally) | {"train/tokens_per_s": tally.total("computed tokens") / seconds}
        if self.dtype == torch.bfloat16 and (peak := peak_flops(self.device)):
            metrics["train/mfu"] = tally.total("model flops") / (seconds * self.mesh.degrees.ranks * peak)
        return metrics

    def score(self, tree: Tree, scorer: Scorer) -> Scores:
        # A cached cast would be a second copy of the model, and would sum its uses' gradients in bfloat16.
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            return scorer(tree)


def _figures(tally: Tally) -> Metrics:
    return tally.means() | {"train/tokens": int(tally.total("tokens"))}
