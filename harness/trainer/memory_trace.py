"""A rank's memory during a step, found by running the real trainer on tensors that hold no data."""

import math
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from harness.algorithms.batch import Row
from harness.algorithms.streams import TEMPERATURES
from harness.config.schema import Config
from harness.hardware.devices import Hardware
from harness.models.loading import empty_model, replace_parameters, shard_of
from harness.models.trees import why_no_mask
from harness.state import ADVANTAGES, Branch
from harness.trainer.architecture import check_divisible
from harness.trainer.attention import causal_attention
from harness.trainer.memory_room import Footprint
from harness.trainer.optimizer import ADAM_MOMENTS
from harness.trainer.packing import Packing, pack
from harness.trainer.scorer import LOGITS_PER_CHUNK
from harness.trainer.tally import Tally
from harness.trainer.trainer import Trainer

BUSIEST_EXPERTS = 2
"""With expert parallelism, a rank is planned for so many times its even share of the tokens."""


class _Allocations(TorchDispatchMode):
    """Counts the bytes of live fake tensors. torch's MemTracker takes neither frozen weights nor a second pass."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the shards.
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type != "meta":
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees and refills gathered weights by resizing their storage, which no dispatch mode sees."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            if id(storage) in self._sizes:
                self._count(storage)

        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize), self:
            yield


@contextmanager
def as_the_busiest_rank() -> Iterator[None]:
    """Meanwhile, a rank sends its tokens evenly to all experts, and gets BUSIEST_EXPERTS times as many back."""
    from transformers.distributed import expert_parallel

    dispatch = expert_parallel.AllToAllEP._dispatch_tokens

    def dispatch_unevenly(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        ranks, experts = self.ep_mesh.size(), self.num_local_experts
        sent = [len(part) for part in np.array_split(np.empty(chosen.numel(), bool), ranks)]
        for_each_expert = math.ceil(BUSIEST_EXPERTS * sent[0] / experts)
        with (  # It exchanges the counts, and reads them from a tensor that has no values here.
            mock.patch.object(expert_parallel, "all_to_all_single", lambda got, *_, **__: got.fill_(for_each_expert)),
            mock.patch.object(type(chosen), "tolist", lambda _: [sent, [for_each_expert * experts] * ranks]),
        ):
            return dispatch(self, hidden, chosen, weights)

    with mock.patch.object(expert_parallel.AllToAllEP, "_dispatch_tokens", dispatch_unevenly):
        yield


def _fused_delta_rule(query: Tensor, key: Tensor, value: Tensor, **_: object) -> tuple[Tensor, None]:
    """Like the CUDA kernel, it holds a state for every 64 tokens. transformers' own loop takes minutes to trace."""
    query, key = (each.repeat_interleave(value.shape[2] // each.shape[2], 2) for each in (query, key))
    states = key[:, ::64, :, :, None] * value[:, ::64, :, None, :]  # [1, chunks, heads, key dim, value dim]
    return (query * key).sum(-1, keepdim=True) * value * states.square().sum(), None


class _FusedSoftmax(torch.autograd.Function):
    """Like the CUDA kernels, it holds the logits and then their gradient, and nothing else of that size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits)
        return torch.empty_like(temperatures), torch.empty_like(temperatures)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None, None


def _sum_as_on_cuda(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only CUDA's autocast sums in float32, and the gradient then takes a whole tensor to come back from that."""
    is_widened = values.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    return torch.sum(values, *args, **{"dtype": torch.float32 if is_widened else None} | kwargs)


def _with_real_tensors(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call


class _FakeTrainer(Trainer):
    _make_mesh = _with_real_tensors(Trainer._make_mesh)

    def _choose_packing(self) -> Packing:
        return Packing.NONE

    def _load(self, name: str, dtype: torch.dtype, overrides: dict[str, Any]) -> PreTrainedModel:
        model = empty_model(name, self.args.vision)
        replace_parameters(model, lambda each: shard_of(torch.empty(each.shape, dtype=dtype), self.mesh.weights))
        check_divisible(self.args, name, why_no_mask(model, recurrent=False))
        if name == self.args.model and not why_no_mask(model, recurrent=True):
            self.packing = Packing.ROWS
        return model

    def _hash_of_base(self) -> str:
        return ""


class Tracer:
    """All sizes are in bytes, for one rank."""

    def __init__(self, args: Config, hardware: Hardware, allocations: _Allocations) -> None:
        self._allocations = allocations
        self._is_for_cuda = hardware.device == "cuda"
        # Compiling only lowers the peak. A replayed route takes the place of the router's own.
        config = args.trainer.model_copy(update={"compile": False, "routing_replay": False})
        self._trainer = trainer = _FakeTrainer(
            args.model_copy(update={"trainer": config}), Hardware("cpu", hardware.dtype)
        )
        for scorer in filter(None, (trainer.scorer, trainer.reference, trainer.teacher)):
            scorer.attention = lambda ends, positions: causal_attention  # It keeps what FlexAttention keeps.
            scorer.chains_need_no_mask = False  # For fake tensors, transformers would make a dense one.
            scorer.logits_per_chunk = LOGITS_PER_CHUNK[hardware.device]
            if self._is_for_cuda and not args.sampling.cuts:
                scorer.fused_softmax = _FusedSoftmax.apply
        self.packs_rows = config.prefix_tree and trainer.packing is not Packing.NONE
        self.trained_parameters = sum(parameter.numel() for parameter in trainer.trainable.values())
        between_steps = allocations.now
        for parameter in trainer.trainable.values():  # As in any micro-batch but a step's first.
            parameter.grad = torch.zeros_like(parameter)
        self._state = allocations.now
        gradients = self._state - between_steps
        self.footprint = Footprint(
            weights=between_steps - len(ADAM_MOMENTS) * gradients,
            gradients=gradients,
            moments=len(ADAM_MOMENTS) * gradients,
            served_model=sum(each.numel() for each in trainer.model.parameters()) * trainer.dtype.itemsize,
        )

    def activations(self, tokens: int, *, recompute: bool) -> int:
        """Returns the most that a pass adds to the footprint, if all its `tokens` are trained."""
        branch = Branch([0] * (tokens + 1), [0] + [1] * tokens, [0.0] * (tokens + 1))
        tree = pack([Row(branch, dict.fromkeys((ADVANTAGES, TEMPERATURES), np.ones((), np.float32)))])
        self._allocations.peak = 0
        trainer = self._trainer
        trainer.scorer.recompute = recompute
        with ExitStack() as patches:
            if self._is_for_cuda:
                patches.enter_context(mock.patch.object(FakeTensor, "sum", _sum_as_on_cuda))
            if trainer.mesh.experts:
                patches.enter_context(as_the_busiest_rank())
            for scorer in filter(None, (trainer.scorer, trainer.teacher)):
                family = sys.modules[type(scorer.model).__module__]
                patches.enter_context(
                    mock.patch.object(family, "torch_chunk_gated_delta_rule", _fused_delta_rule, create=True)
                )
            # Without the loss, which holds a few numbers a token, and may be a user's that needs real ones.
            scored = trainer.forward(tree, 0, None, Tally())
            may_use_entropy = trainer.args.trainer.entropy_coef or trainer.args.custom_loss_function_path
            (scored.logprobs + scored.entropy if may_use_entropy else scored.logprobs).sum().backward()
        return self._allocations.peak - self._state


@contextmanager
def tracing(args: Config, hardware: Hardware, ranks: int) -> Iterator[Tracer]:
    """Needs only the model's config. Meanwhile, nothing else in the process may use torch."""
    with ExitStack() as stack:
        if ranks > 1:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            stack.enter_context(mock.patch("sys.excepthook"))  # torch would leave one of its own behind.
            dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        allocations = _Allocations()
        stack.enter_context(allocations.counting())
        # FSDP makes a mesh for divided experts, which needs real tensors.
        stack.enter_context(
            mock.patch.object(dist.DeviceMesh, "__init__", _with_real_tensors(dist.DeviceMesh.__init__))
        )
        # peft moves its layers to where they are already, which torch cannot do with fake ones.
        with mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
            tracer = Tracer(args, hardware, allocations)
        yield tracer
