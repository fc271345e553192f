"""Makes a causal LM: from its files, as one rank's shards, or from its config alone."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from harness.config.schema import VisionConfig
from harness.errors import UsageError
from harness.models.cpu_linear import faster_linear, replace_linear
from harness.models.files import model_folder, name_and_revision, stores_experts_apart
from harness.models.vision.families import family_of
from harness.runtime.error_text import describe

_LOADING = threading.Lock()  # transformers changes torch's default dtype for the whole process.

warnings.filterwarnings("ignore", "DTensor random operators")  # It is about values that loading replaces.


def auto_class(name: str, vision: VisionConfig | None) -> Any:
    sees = family_of(name, vision or VisionConfig())
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def load_model(
    name: str,
    dtype: torch.dtype,
    mesh: DeviceMesh | None = None,
    *,
    vision: VisionConfig | None = None,
    overrides: dict[str, Any] | None = None,
) -> PreTrainedModel:
    """With a `mesh`, each parameter is split along its first dimension, and only this rank's part is read.

    `overrides` take the place of those keys of the model's config.
    """

    def placed(parameter: Parameter) -> torch.Tensor:
        if mesh is None or type(parameter) is not Parameter:
            return parameter
        # transformers cannot stack no experts, so a rank that gets none reads a slice of each, and then drops it.
        gets_no_expert = parameter.ndim == 3 and mesh.get_local_rank() >= len(parameter.chunk(mesh.size()))
        return shard_of(parameter, mesh, 2 if gets_no_expert and stores_experts_apart(name) else 0)

    def along_first_dimension(parameter: Any) -> torch.Tensor:
        if parameter.placements[0].dim == 0:
            return parameter
        return shard_of(parameter.to_local().new_zeros(()).expand(parameter.shape), mesh)

    source, revision = name_and_revision(name)
    with _building(name, placed):
        model, info = auto_class(name, vision).from_pretrained(
            source,
            revision=revision,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # Or a model on CUDA gets kernels from the hub, of which some have no backward pass.
            **overrides or {},
        )
    if info["missing_keys"]:
        raise UsageError(f"the model {name!r} lacks weights, such as {min(info['missing_keys'])}")
    if mesh:
        replace_parameters(model, along_first_dimension)
    _copy_mapped_tensors(model)
    if kind := faster_linear():
        replace_linear(model, kind)
    return _ready(model)


@torch.no_grad()
def _copy_mapped_tensors(model: PreTrainedModel) -> None:
    """transformers leaves a tensor in its file if the dtype fits, so it would change or vanish with that file."""
    for tensor in (*model.parameters(), *model.buffers()):
        own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if own.is_cpu and not own.untyped_storage().resizable():
            own.data = own.clone()


def shard_of(tensor: torch.Tensor, mesh: DeviceMesh | None, dimension: int = 0) -> torch.Tensor:
    if mesh is None:
        return tensor
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(tensor, mesh, [Shard(dimension)], src_data_rank=None)


def empty_model(name: str, vision: VisionConfig | None = None) -> PreTrainedModel:
    """Builds it from the config alone, in float32. Its parameters are on the meta device; its buffers are real."""
    with _building(name, lambda parameter: parameter.to("meta")):
        config = transformers.AutoConfig.from_pretrained(model_folder(name))
        model = auto_class(name, vision).from_config(config, dtype=torch.float32)
    return _ready(model)


def replace_parameters(model: torch.nn.Module, replacement: Callable[[Parameter], torch.Tensor]) -> None:
    """Tied parameters stay tied."""
    new = {old: _as_parameter(replacement(old), old) for old in model.parameters()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[old])


def _as_parameter(tensor: torch.Tensor, old: Parameter) -> Parameter:
    return old if tensor is old else Parameter(tensor, old.requires_grad)


@contextmanager
def _building(name: str, placed: Callable[[Parameter], torch.Tensor]) -> Iterator[None]:
    """Each parameter that this thread makes meanwhile is replaced by `placed` of it."""
    thread = threading.current_thread()

    def place(module: torch.nn.Module, _: str, parameter: Parameter) -> Any:  # torch's own annotation is None.
        return _as_parameter(placed(parameter), parameter) if threading.current_thread() is thread else parameter

    transformers.logging.disable_progress_bar()
    try:
        with _LOADING, register_module_parameter_registration_hook(place):
            yield
    except Exception as error:
        raise UsageError(f"cannot load the model {name!r}: {describe(error)[:300]}") from None


def _ready(model: PreTrainedModel) -> PreTrainedModel:
    """It stays in eval mode, as dropout would make the trainer's logprobs differ from the engine's."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would leave the cap out.
    return model.eval()
