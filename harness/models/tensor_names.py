"""How SGLang holds a model's tensors, in terms of the names that transformers gives them."""

from collections.abc import Collection
from typing import NamedTuple


class Layout(NamedTuple):
    parts: list[str]
    """The tensors that it joins into one."""
    split_dim: int
    """The dimension of each part that it splits among its ranks."""


_PROJECTIONS = {
    "qkv_proj": Layout(["q_proj", "k_proj", "v_proj"], 0),
    "gate_up_proj": Layout(["gate_proj", "up_proj"], 0),
    "o_proj": Layout(["o_proj"], 1),
    "down_proj": Layout(["down_proj"], 1),
}


def layout_in_sglang(served: str, ours: Collection[str], *, ranks: int, kv_heads: int | None) -> Layout | None:
    """How a server with `ranks` makes its tensor `served` from `ours`, or None if that is not known."""
    module, _, leaf = served.rpartition(".")
    kind = module.rpartition(".")[2]
    if leaf != "weight" or kind not in _PROJECTIONS:
        return None
    if kind == "qkv_proj" and kv_heads and kv_heads % ranks:  # It then copies heads instead of splitting them.
        return None
    projection = _PROJECTIONS[kind]
    parts = [f"{module.removesuffix(kind)}{part}.weight" for part in projection.parts]
    return Layout(parts, projection.split_dim) if all(part in ours for part in parts) else None
