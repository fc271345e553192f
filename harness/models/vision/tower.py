"""A forward pass of a model that sees. The trainer and the embedded engine share it.

The model's own forward pass takes whole images in whole sequences. Ours hold trees, and parts of prompts.
"""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from harness.config.schema import VisionConfig
from harness.errors import RunError
from harness.models.vision.encoder import image_encoder
from harness.models.vision.families import Family, family_of
from harness.models.vision.positions import ImagePositions
from harness.state import Picture

KEPT_BYTES = 2**32
"""Of embeddings, in the host's memory."""


class _Encoded(NamedTuple):
    embeddings: Tensor
    """[placeholders, levels, hidden]. The first level is the input; any others are added after the first layers."""
    ids: np.ndarray
    width: int


def tower_of(model: PreTrainedModel, name: str, config: VisionConfig) -> "Tower | None":
    family = family_of(name, config)
    return Tower(model, name, family, config) if family else None


def _leaves(tensors: list[Tensor]) -> set[Tensor]:
    """The parameters that a backward pass from `tensors` would reach."""
    visited: set[Any] = set()
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) and node not in visited:
            visited.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}


class Tower:
    def __init__(self, model: PreTrainedModel, name: str, family: Family, config: VisionConfig) -> None:
        self.modules = [getattr(model.base_model, part) for part in family.tower]
        self._names = [f"{model.base_model_prefix}.{part}" for part in family.tower]
        self._model = model
        self._has_grid = not family.is_tiled
        self._image_encoder = image_encoder(name, config)
        self._kept: MutableMapping[str, _Encoded] | None = None
        self.cut_off: set[str] = set()
        """The names of its trained parameters to which the last images sent no gradient. They get one of zeros."""

    def forget(self) -> None:
        """After its weights have changed."""
        self._kept = None

    def forward(
        self, tokens: np.ndarray, places: ImagePositions, inputs: dict[str, Any], own: slice = slice(0, None, 1)
    ) -> Any:
        """Runs the base model. `inputs` are its arguments for text: the `own` part of `tokens`, and any padding."""
        inputs = dict(inputs)
        embeddings = self._model.get_input_embeddings()(inputs.pop("input_ids"))[0]  # [tokens, hidden]
        device = embeddings.device
        trained = {
            f"{prefix}.{name}": parameter
            for prefix, module in zip(self._names, self.modules, strict=True)
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        where, seen = self._embeddings_in(tokens, places, is_trained=bool(trained))
        if seen:
            is_own = torch.from_numpy(where % own.step == own.start)
            index = torch.from_numpy(where // own.step)[is_own].to(device)
            parts = zip(seen, is_own.split(list(map(len, seen))), strict=True)
            first, *deeper = torch.cat([each[chosen].to(device) for each, chosen in parts]).unbind(1)
            embeddings = embeddings.index_copy(0, index, first.to(embeddings.dtype))
            if deeper:
                mask = torch.zeros(len(embeddings), dtype=torch.bool, device=device).index_fill(0, index, True)
                inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": deeper}
        if trained and torch.is_grad_enabled():  # Ranks must have gradients for the same weights, images or none.
            embeddings = embeddings + 0 * sum(parameter.flatten()[0] for parameter in trained.values())
            if seen:
                reached = _leaves(seen)
                self.cut_off = {name for name, parameter in trained.items() if parameter not in reached}
        if self._has_grid:
            positions = torch.from_numpy(places.grid_positions())[:, own].to(device)
            inputs["position_ids"] = pad(positions, (0, len(embeddings) - positions.shape[1]))[:, None]
        return self._model.get_decoder()(inputs_embeds=embeddings[None], **inputs)

    def _embeddings_in(
        self, tokens: np.ndarray, places: ImagePositions, *, is_trained: bool
    ) -> tuple[np.ndarray, list[Tensor]]:
        """The places of the placeholders, in order, and their embeddings."""
        is_placeholder = tokens == self._image_encoder.placeholder
        is_filled = np.zeros(len(tokens), bool)
        encoded: dict[str, _Encoded] = {}
        seen = []
        for picture, where, offsets in places.shown:
            if picture.digest not in encoded:
                encoded[picture.digest] = self._encode(picture) if is_trained else self._encode_once(picture)
            embeddings, ids, width = encoded[picture.digest]
            is_same_size = (len(ids), width) == (picture.end - picture.start, picture.width)
            if not is_same_size or (ids[offsets] != tokens[where]).any():
                raise RunError(
                    "an image's tokens are not those that this model makes of it: the rollout was sampled with "
                    "another model or other [vision] settings, or a hook has moved its tokens"
                )
            rows = np.cumsum(ids == self._image_encoder.placeholder) - 1
            seen.append(embeddings[torch.from_numpy(rows[offsets[is_placeholder[where]]])])
            is_filled[where] = is_placeholder[where]
        is_bare = is_placeholder & ~is_filled
        if (is_bare[1:] & is_bare[:-1]).any():  # A lone one may have been sampled.
            raise RunError("a branch has an image's tokens without the image: keep `pictures` when you copy a Branch")
        return np.flatnonzero(is_filled), seen

    def _encode_once(self, picture: Picture) -> _Encoded:
        if self._kept is None:
            import cachetools

            self._kept = cachetools.LRUCache(KEPT_BYTES, lambda encoded: encoded.embeddings.nbytes)
        if (encoded := self._kept.get(picture.digest)) is None:
            encoded = self._encode(picture)
            self._kept[picture.digest] = encoded = encoded._replace(embeddings=encoded.embeddings.cpu())
        return encoded

    def _encode(self, picture: Picture) -> _Encoded:
        pixels = self._image_encoder.processor().pixels(picture.url)
        if torch.is_grad_enabled():  # So that the activations of one image are held at a time.
            embeddings = checkpoint(self._run, pixels.arrays, use_reentrant=False)
        else:
            embeddings = self._run(pixels.arrays)
        return _Encoded(embeddings, np.array(pixels.ids), pixels.width)

    def _run(self, arrays: dict[str, np.ndarray]) -> Tensor:
        model = self._model
        tensors = {name: torch.from_numpy(array).to(model.device) for name, array in arrays.items()}
        output = model.base_model.get_image_features(**tensors, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        size = model.config.get_text_config().hidden_size
        # Releases of transformers differ in how they split a level.
        return torch.stack([torch.cat(tuple(level)).reshape(-1, size) for level in levels], dim=1)
