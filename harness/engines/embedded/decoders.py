"""Next-token logits for many sequences, with a KV cache."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from harness.models.head import logits_of
from harness.models.trees import Layer, TreeAttention, tree_inputs
from harness.models.vision.positions import ImagePositions, keys_of
from harness.models.vision.tower import Tower
from harness.state import Picture

PREFILL_TOKENS = 512
"""Prompt tokens in one forward pass."""
SPARE_SLOTS = 1024


@dataclass(eq=False)
class Sequence:
    """A sequence is one request's tokens, with their place in the cache."""

    tokens: list[int]
    pictures: tuple[Picture, ...] = ()
    slots: list[int] = field(default_factory=list)
    """Where the tree decoder keeps each token's keys and values."""
    cache: dict[str, Any] | None = None
    """The plain decoder's own cache for it."""

    def forget(self) -> None:
        self.slots = []
        self.cache = None


class TreeDecoder:
    """All sequences share one cache, laid out as a prefix tree, and one forward pass serves them all.

    So a group's prompt is computed once, and a rollout's next turn starts where its last one ended.
    """

    def __init__(self, model: PreTrainedModel, tower: Tower | None, keep_finished: int) -> None:
        self._model = model
        self._tower = tower
        self._finished: deque[list[int]] = deque(maxlen=keep_finished)
        self.reset()

    def reset(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._layers: dict[torch.nn.Module, list[torch.Tensor]] = {}  # keys and values, [kv_heads, capacity, dim]
        self._finished.clear()
        self._compact_at = SPARE_SLOTS

    def release(self, sequence: Sequence) -> None:
        self._finished.append(sequence.slots)

    def step(self, sequences: list[Sequence]) -> dict[Sequence, torch.Tensor]:
        """Logits for the sequences whose prompts are read to the end."""
        if len(self._children) > self._compact_at:
            self._compact(sequences)
        queries: dict[int, tuple[Sequence, int]] = {}  # slot -> a sequence that has it, and its position
        for sequence in sequences:
            self._extend(sequence, queries)
        ready = [sequence for sequence in sequences if len(sequence.slots) == len(sequence.tokens)]
        rows = {slot: row for row, slot in enumerate(queries)}
        visible = np.zeros((len(queries), len(self._children)), dtype=bool)
        paths = {sequence: np.array(sequence.slots) for sequence in {s for s, _ in queries.values()}}
        for row, (sequence, position) in enumerate(queries.values()):
            visible[row, paths[sequence][: position + 1]] = True
        wanted = sorted({rows[sequence.slots[-1]] for sequence in ready}) or [0]

        def tensor(values: list[int] | np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values, device=self._model.device)

        tokens = [sequence.tokens[position] for sequence, position in queries.values()]
        inputs = tree_inputs(
            tensor(tokens),
            tensor([position for _, position in queries.values()]),
            self._attention(tensor(list(queries)), tensor(visible)),
        )
        if self._tower:
            places = ImagePositions()
            for sequence, own in itertools.groupby(queries.values(), lambda query: query[0]):
                places.add(sequence.pictures, np.array([position for _, position in own]))
            logits = logits_of(
                self._model, self._tower.forward(np.array(tokens), places, inputs)[0][0, wanted], {}
            ).float()
        else:
            logits = self._model(**inputs, logits_to_keep=tensor(wanted)).logits[0]
        return {sequence: logits[wanted.index(rows[sequence.slots[-1]])] for sequence in ready}

    def _extend(self, sequence: Sequence, queries: dict[int, tuple[Sequence, int]]) -> None:
        """Give its new tokens their slots, as far as this pass has room, and note those to compute."""
        slots = sequence.slots
        last = len(sequence.tokens) - 1
        keys = keys_of(sequence.pictures)
        for position in range(len(slots), last + 1):
            edge = (slots[-1] if slots else -1, keys.get(position, sequence.tokens[position]))
            is_new = edge not in self._children
            if is_new and position < last and len(queries) >= PREFILL_TOKENS:
                return
            slots.append(self._children.setdefault(edge, len(self._children)))
            if is_new or position == last:  # A cached last token is computed again, for its logits.
                queries.setdefault(slots[-1], (sequence, position))

    def _attention(self, slots: torch.Tensor, visible: torch.Tensor) -> TreeAttention:
        """Writes the queries' keys and values to `slots`. `visible` is [queries, slots in use]."""
        used = visible.shape[1]
        masks: dict[int, torch.Tensor] = {}

        def attend(layer: Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            cached = self._layers.setdefault(layer.module, [key[0, :, :0], value[0, :, :0]])
            for which, new in enumerate((key[0], value[0])):
                if (held := cached[which].shape[1]) < used:
                    room = new.new_empty(new.shape[0], used * 3 // 2 + 256 - held, new.shape[2])
                    cached[which] = torch.cat([cached[which], room], dim=1)
                cached[which].index_copy_(1, slots, new)
            # Heads that share keys become more queries, so that the cache is never copied for them.
            sharing = query.shape[1] // key.shape[1]
            if sharing not in masks:
                masks[sharing] = torch.where(visible, 0.0, -torch.inf).to(query.dtype).repeat(sharing, 1)
            folded = query.reshape(1, key.shape[1], -1, query.shape[3])
            keys, values = (held[None, :, :used] for held in cached)
            output = scaled_dot_product_attention(folded, keys, values, masks[sharing], scale=layer.scale)
            return output.reshape(*query.shape[:3], -1)

        return attend

    def _compact(self, sequences: list[Sequence]) -> None:
        """Drop what no running or just finished sequence uses: attention pays for every slot."""
        paths = [*(sequence.slots for sequence in sequences), *self._finished]
        kept = sorted({slot for path in paths for slot in path})
        moved = {-1: -1} | {slot: new for new, slot in enumerate(kept)}
        self._children = {
            (moved[parent], token): moved[slot] for (parent, token), slot in self._children.items() if slot in moved
        }
        for path in paths:
            path[:] = [moved[slot] for slot in path]
        index = torch.tensor(kept, dtype=torch.long, device=self._model.device)
        for cached in self._layers.values():
            cached[:] = [held.index_select(1, index) for held in cached]
        self._compact_at = len(kept) * 5 // 4 + SPARE_SLOTS


class PlainDecoder:
    """One forward pass per sequence, with the model's own cache: for models that cannot follow a tree."""

    def __init__(self, model: PreTrainedModel, tower: Tower | None) -> None:
        self._model = model
        self._tower = tower

    def reset(self) -> None:
        """Sequences hold all the state."""

    def release(self, sequence: Sequence) -> None:
        sequence.forget()

    def step(self, sequences: list[Sequence]) -> dict[Sequence, torch.Tensor]:
        logits = {}
        for sequence in sequences:
            new = sequence.tokens[-1:] if sequence.cache else sequence.tokens
            tokens = torch.tensor([new], device=self._model.device)
            inputs = {"input_ids": tokens, "use_cache": True, **(sequence.cache or {})}
            if self._tower:
                places = ImagePositions()
                places.add(sequence.pictures, np.arange(len(sequence.tokens) - len(new), len(sequence.tokens)))
                output = self._tower.forward(np.array(new), places, inputs)
                logits[sequence] = logits_of(self._model, output[0][0, -1], {}).float()
            else:
                output = self._model(**inputs, logits_to_keep=1)
                logits[sequence] = output.logits[0, -1]
            # Architectures, and releases of transformers, differ in what they call it.
            names = ("cache", "past_key_values", "cache_params")
            sequence.cache = {name: value for name, value in output.items() if name in names}
        return logits
