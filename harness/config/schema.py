"""Every config key, with its default and its help. `docs/reference/config.md` is generated from this file."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from harness.config.inline import Inline

DEFAULT_ROLLOUT_FUNCTION = "harness.VerifiersRolloutFn"
DOCKERFILE = "dockerfile:"
IMAGE_TRANSPORT = rf"^(docker://|oci:|oci-archive:|docker-archive:|{DOCKERFILE})"
ImageSource = Annotated[Annotated[str, Field(pattern=IMAGE_TRANSPORT)] | Path, Field(union_mode="left_to_right")]


class Table(BaseModel):
    # Not frozen, because a user's program may set keys on what `load_config` returns.
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, hide_input_in_errors=True
    )


class OpenTable(Table):
    """A table whose other keys belong to a library, which checks them."""

    model_config = ConfigDict(extra="allow")

    @property
    def extras(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _check_urls(urls: list[str]) -> None:
    for url in urls:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"urls start with http:// or https://, unlike {url!r}")
        if "@" in url:
            raise ValueError("a URL holds no credentials; see api_key_var")


class SamplingConfig(Table):
    temperature: float = Field(default=1.0, ge=0)
    """Training needs it above 0."""
    max_tokens: int = Field(default=4096, ge=1)
    """Most tokens sampled in one turn."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Below 1, training needs a `top_k` too."""
    top_k: int = Field(default=-1, ge=-1)
    """0 or -1 is off. Training takes at most 1,024."""
    stop: list[str] = []
    """Strings that end a turn."""
    presence_penalty: float = 0.0
    """Eval only, and not on the embedded engine."""
    frequency_penalty: float = 0.0
    """Eval only, and not on the embedded engine."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """Eval only, and not on the embedded engine."""

    @property
    def cuts(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def penalized(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


class RendererConfig(Table):
    name: str = "auto"
    """A renderer of the `renderers` package (`qwen3`, ...), or `template` for the model's chat template.
    `auto` takes a dedicated one that gives the same ids as the template, and otherwise the template."""
    enable_thinking: bool | None = None
    """Unset keeps the model's default."""
    thinking_retention: Literal["tool_cycle", "all"] | None = None
    """`all` keeps earlier reasoning in the prompt, so that a run is one branch. Unset follows model and agent."""


class VisionConfig(Table):
    """For models that see images."""

    enabled: bool | None = None
    """Load the vision tower. Default: yes, but for Qwen3.5, which needs `true` to see images."""
    train: bool = False
    """Train the tower and its projector too. Otherwise they are frozen, and LoRA leaves them out."""
    image_tokens: int | None = Field(default=None, ge=4)
    """Larger images are scaled down to so many tokens, or to the model's least. Default: the model's own most."""
    max_pixels: int = Field(default=50_000_000, ge=1, le=150_000_000)
    """An image with more, before any scaling, fails its rollout."""
    max_bytes: int = Field(default=32_000_000, ge=1)
    """An image whose file is larger fails its rollout."""
    max_images: int = Field(default=256, ge=1)
    """In one prompt. A run that would go beyond is truncated."""


class RopeScalingConfig(Table):
    """YaRN, for a longer context than the model's config gives. It holds for trainer, engine and checkpoints alike."""

    rope_type: Literal["yarn"] = "yarn"
    """There is no other."""
    factor: float = Field(gt=1)
    """Required. The context becomes this many times the original one."""
    original_max_position_embeddings: int = Field(ge=1)
    """Required. The context that the model was trained with, as its makers give it: 32,768 for Qwen3."""


class EngineConfig(Table):
    type: Literal["embedded", "sglang"] = "embedded"
    """`sglang` is implied by `urls`."""
    urls: list[str] = []
    """Running SGLang servers or routers. With none, the harness starts its own."""
    servers: int = Field(default=1, ge=1)
    """How many servers to start on this machine. With `[cluster]`, see `cluster.servers`."""
    args: dict[str, Any] = {}
    """Flags for the servers that the harness starts: `{ mem_fraction_static = 0.4 }`."""
    python: Path | None = None
    """The interpreter of an existing SGLang environment, or its folder. Default: the cached one."""
    api_key_var: str = "SGLANG_API_KEY"
    """The variable that holds the `--api-key` of `urls`, if they have one."""
    admin_key_var: str = "SGLANG_ADMIN_API_KEY"
    """The variable that holds the `--admin-api-key` of `urls`. Training needs it."""
    weight_transfer: Literal["auto", "disk", "broadcast", "adapter"] = "auto"
    """For servers that the harness starts, `auto` is `adapter` if possible, else `broadcast` in a `[cluster]`
    that is not colocated. Otherwise it is `disk`."""
    release_memory: bool | None = None
    """Servers give up their GPU memory during each step. Default: if `max_staleness` is 0 and the GPU is shared."""
    verify_weights: bool | Literal["partial"] = True
    """Prove each update by checksums. `"partial"` accepts a model with tensors whose layout on the server is unknown.
    Switch off only for a server that renames or rearranges all weights."""
    context_length: int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its reply. Default: the model's or the server's limit."""
    request_timeout_s: float = Field(default=900, gt=0)
    """How long one request to SGLang may take before it is sent again."""
    max_retries: int = Field(default=6, ge=0)
    """Retries of one request to SGLang."""
    startup_timeout_s: float = Field(default=900, gt=0)
    """How long a server or a rollout worker may take to start, or a server to load an update."""
    max_batch_size: int = Field(default=64, ge=1)
    """Sequences that the embedded engine decodes together."""

    @field_validator("args")
    @classmethod
    def _one_spelling(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return {name.replace("-", "_"): value for name, value in flags.items()}

    @model_validator(mode="after")
    def _urls_mean_sglang(self) -> Self:
        if self.urls and self.type == "embedded":
            if "type" in self.model_fields_set:
                raise ValueError("urls need type = 'sglang'")
            self.type = "sglang"
        _check_urls(self.urls)
        return self


class LoraConfig(Table):
    rank: int = Field(default=0, ge=0)
    """0 trains all weights."""
    alpha: float = Field(default=32, gt=0)
    """The update is scaled by `alpha / rank`."""
    target_modules: list[str] = []
    """Linear layers to adapt. Default: all but the output layer."""


class LengthPenaltyConfig(Table):
    """Taken from a reward before advantages are made. It grows evenly with the tokens sampled in all turns."""

    coef: float = Field(default=0.0, ge=0)
    """The full penalty. 0 is off."""
    start: int = Field(default=0, ge=0)
    """So many tokens are free."""
    end: int | None = Field(default=None, ge=1)
    """So many cost the full penalty. Default: the most that the run could sample, in all its turns."""


class TrainerConfig(Table):
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How it falls after the warm-up, to reach `min_lr` in the last step."""
    warmup_steps: int = Field(default=0, ge=0)
    """Step s of these has `lr * s / warmup_steps`."""
    min_lr: float = Field(default=0.0, ge=0)
    """Where `linear` and `cosine` end."""
    updates_per_batch: int = Field(default=1, ge=1)
    """Optimizer steps on one batch, each on a share of its groups. They make one version."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's betas."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "none"] = "grpo"
    """The advantage estimator. `none` leaves rewards out, to learn from a `[teacher]` alone."""
    loss: Literal["clipped", "cispo", "gspo"] = "clipped"
    """The policy loss."""
    loss_aggregation: Literal["token", "sequence", "constant"] = "token"
    """A mean over tokens; a mean over samples of their means; or one of their sums over the largest `max_tokens`."""
    clip_low: float = Field(default=0.2, ge=0)
    """The importance ratio's lower bound is `1 - clip_low`."""
    clip_high: float = Field(default=0.2, ge=0)
    """Its upper bound is `1 + clip_high`."""
    importance_weight: Literal["none", "truncated", "masked"] = "none"
    """Clip against the policy at the start of the step, and weight tokens by its probability over the engine's."""
    importance_min: float = Field(default=0.5, ge=0, le=1)
    """`masked` drops a token with a smaller weight."""
    importance_max: float = Field(default=2.0, ge=1)
    """`masked` drops a token with a larger weight; `truncated` lowers the weight to this."""
    mask_truncated: bool = False
    """Train no token of a truncated sample. It stays in its group's baseline."""
    kl_coef: float = Field(default=0.0, ge=0)
    """Weight of the KL penalty to the starting model."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """Weight of the entropy bonus."""
    max_logprob_gap: float = Field(default=0.5, gt=0)
    """A step whose `train/logprob_gap` is larger changes no weight, and three in a row end the run."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Each rank's tokens in one forward pass; a longer row goes alone. Default: 768 on a CPU, 16,384 on CUDA."""
    prefix_tree: bool = True
    """Compute tokens that rows share once."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass. Always on for a row beyond `micro_batch_tokens`."""
    context_parallel: int = Field(default=1, ge=1)
    """So many ranks share the tokens of one pass. It must divide `cluster.trainer_ranks` and the attention heads."""
    expert_parallel: int = Field(default=1, ge=1)
    """So many ranks share each layer's experts. It must divide `cluster.trainer_ranks` and the experts."""
    offload: bool = False
    """Keep Adam's moments in the host's memory: half of what a trained parameter takes on a GPU."""
    compile: bool = False
    """Compile each layer with `torch.compile`. It is meant for CUDA."""
    routing_replay: bool = False
    """For a mixture of experts: train each token through the experts that SGLang chose for it."""
    sampling_replay: bool = True
    """Train each token among the ids that `top_p` and `top_k` kept for it. With `false`, training refuses those two."""
    lora: LoraConfig = LoraConfig()
    length_penalty: LengthPenaltyConfig = LengthPenaltyConfig()

    @model_validator(mode="after")
    def _only_falls(self) -> Self:
        if self.lr_schedule != "constant" and self.min_lr > self.lr:
            raise ValueError("min_lr is above lr")
        return self


class TeacherConfig(Table):
    """On-policy distillation: a model with the same tokenizer scores every sampled token."""

    model: str | None = None
    """A hub name or a folder, which the trainer's ranks load."""
    urls: list[str] = []
    """Or running SGLang servers."""
    api_key_var: str = "TEACHER_API_KEY"
    """The variable that holds their `--api-key`, if they have one."""
    coef: float = Field(default=1.0, gt=0)
    """A token's advantage gains this times the teacher's logprob less the policy's."""

    @property
    def is_set(self) -> bool:
        return bool(self.model or self.urls)

    @model_validator(mode="after")
    def _is_in_one_place(self) -> Self:
        if self.model and self.urls:
            raise ValueError("give either model or urls")
        _check_urls(self.urls)
        return self


class SftConfig(Table):
    """For `harness sft`."""

    data: Path | None = None
    """A run folder, for its passing rollouts, or JSON Lines of `messages` and `tools`."""
    batch_size: int | None = Field(default=None, ge=1)
    """Conversations per step. Default: `rollout_batch_size * n_samples_per_prompt`."""


class SandboxConfig(Table):
    bwrap: str = "bwrap"
    """The bubblewrap binary."""
    rootfs: Path | None = None
    """A folder to use as the root file system. Default: the host's system folders."""
    image: str | None = None
    """The image for tasks that name none."""
    images: dict[str, ImageSource] = {}
    """Where a task's image or a Dockerfile's `FROM` comes from, if not from its registry: `docker://OTHER`,
    `dockerfile:FOLDER`, a `docker save` archive, an OCI folder or a root file system folder."""
    image_cache: Path = Path("~/.cache/agent-rl-harness/images")
    """Where images are unpacked. Processes and nodes may share it."""
    image_cache_gb: float = Field(default=200, gt=0)
    """Beyond this, the images that were used longest ago are removed."""
    build_timeout_s: float | None = Field(default=None, gt=0)
    """Time for building one Dockerfile. Default: the task's `build_timeout_sec`, or 600."""
    build_memory_mb: int = Field(default=8192, ge=256)
    """Memory of all the processes of a build."""
    build_disk_mb: int = Field(default=32_768, ge=1)
    """Files written in a build, which holds about three copies of what it adds."""
    env: dict[str, str] = {}
    """Variables for every command, such as a package mirror's address. Secrets are cut from what the model reads."""
    pass_env: list[str] = []
    """The host's variables that a task may ask for."""
    mounts: list[str] = []
    """Read-only mounts, each `PATH` or `HOST_PATH:BOX_PATH`."""
    network: bool | Literal["setup", "setup+grading", "host"] = False
    """`true` gives each box, and each build, a way out of its own network. `"setup"` closes it when the agent starts,
    and `"setup+grading"` opens it again afterwards. `"host"` shares the host's network, with its ports and loopback."""
    command_timeout_s: float = Field(default=60, gt=0)
    """Time for one of the model's commands."""
    max_output_bytes: int = Field(default=16_000, ge=100)
    """Output of one command that the model sees; the middle is cut."""
    memory_mb: int = Field(default=2048, ge=64)
    """Memory of all the box's processes. Left at its default, a task's own request counts instead."""
    max_processes: int = Field(default=256, ge=8)
    """Processes in the box."""
    disk_mb: int = Field(default=512, ge=1)
    """Files written in the box. Left at its default, a task's own request counts instead."""
    scratch: Path | None = None
    """A folder on a local disk for those files. Default: they are held in memory."""
    cpus: float | None = Field(default=None, gt=0)
    """Cores' worth of CPU time for a box. It needs a cgroup."""
    cgroups: tuple[Path, ...] | None = None
    """The cgroups under which boxes get theirs; `[]` for none. Default: the job's own, if it was delegated."""
    seccomp: bool = True
    """Refuse the system calls that Docker refuses."""
    overcommit: float = Field(default=8, gt=0)
    """Rollouts wait while the memory limits of a node's boxes add up to this many times its memory."""

    @model_validator(mode="after")
    def _has_one_default_root(self) -> Self:
        if self.image and self.rootfs:
            raise ValueError("give either sandbox.image or sandbox.rootfs")
        return self


class EnvConfig(OpenTable):
    """A Verifiers environment config (`taskset`, `agent`, ...), plus these keys."""

    name: str = ""
    """Its name in metrics and flags. Default: the taskset's id."""
    loop: str = "localhost"
    """`localhost` or `sandbox`."""
    weight: float = Field(default=1.0, gt=0)
    """Its share of the training tasks."""
    select: dict[str, Any] = {}
    """Verifiers' task selection: `include`, `exclude`, `skip`, `limit`, `shuffle`, `seed`."""
    exclude_file: Path | None = None
    """A file of task keys to leave out after `select`, one to a line, as `harness check --solutions` writes it."""
    allow_host_commands: bool = False
    """Let an agent run the model's commands on this machine, with no isolation."""
    on_agent_crash: Literal["fail", "score"] | None = None
    """`score` grades what was done before any crash of the agent after a reply. `fail` drops those of unknown cause.
    Unset drops them too, but ends a run in which they are common."""
    on_grader_error: Literal["fail", "score"] | None = None
    """`score` gives `failure_reward` to a rollout whose reward raised. `fail` drops those of unknown cause.
    Unset drops them too, but ends a run in which they are common."""
    failure_reward: float | None = None
    """For a rollout that left nothing to grade. Default: 0, or its group's lowest reward if that is lower."""
    sandbox: SandboxConfig = SandboxConfig()

    @model_validator(mode="after")
    def _name_after_taskset(self) -> Self:
        taskset = self.extras.get("taskset")
        if not isinstance(taskset, dict) or not isinstance(taskset.get("id"), str):
            raise ValueError("an environment needs taskset.id")
        self.name = self.name or str(getattr(taskset["id"], "label", taskset["id"]))
        return self


class EvalConfig(Table):
    interval: int | None = Field(default=None, ge=0)
    """Steps between evals, besides those before and after training. 0 switches all of them off."""
    n_samples: int | None = Field(default=None, ge=1)
    """Rollouts per task. Default: `n_samples_per_prompt`."""
    n_tasks: int | None = Field(default=None, ge=1)
    """Tasks per environment. Default: all."""
    envs: list[EnvConfig] = []
    """Held-out environments. Each starts from the `[[env]]` of its name, less `select`."""
    sampling: dict[str, Any] = {}
    """Keys of `[sampling]` that hold in every eval, whatever else sets them: `{ temperature = 0 }`."""


class ClientConfig(OpenTable):
    """An OpenAI-compatible endpoint for `harness eval`. Takes Verifiers' other client keys too."""

    base_url: str | None = None
    """With it, `model` names a model of that endpoint and no engine starts."""
    api_key_var: str = "OPENAI_API_KEY"
    """The variable that holds its key."""


class ClusterConfig(Table):
    address: str | None = None
    """A running Ray cluster (`auto`, `HOST:PORT`). Default: start one on this machine."""
    rollout_workers: int = Field(default=1, ge=1)
    """Processes that run the rollout function, spread over the nodes."""
    servers: int = Field(default=1, ge=1)
    """SGLang servers to start, unless `engine.urls` names some."""
    gpus_per_server: int = Field(default=1, ge=0)
    """Each server's tensor parallelism. 0 is the CPU."""
    trainer_ranks: int = Field(default=1, ge=1)
    """FSDP2 ranks."""
    gpus_per_rank: int = Field(default=1, ge=0, le=1)
    """0 is the CPU."""
    colocate: bool = False
    """Servers and ranks have the same GPUs, in turns. `servers * gpus_per_server` must then be `trainer_ranks`."""


class WandbConfig(Table):
    project: str | None = None
    """Setting it logs to Weights & Biases."""
    entity: str | None = None
    """The team or user."""
    offline: bool = False
    """Write to the run folder only, for `wandb sync`."""


class Config(Table):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A folder, a hub name, or `NAME@REVISION` for a branch, tag or commit of one."""
    output_dir: Path | None = None
    """The run folder. Default: a new dated folder under `runs/`."""
    resume: bool = False
    """Go on from the last checkpoint in `output_dir`, or from step 1 if it never had one. An eval plays the rest."""
    resume_from: Path | None = None
    """A checkpoint, or `RUN:STEP`, from which a new folder goes on. A step with no checkpoint is rebuilt."""
    seed: int = 0
    """Seeds task order, sampling, and the global generators that a taskset may draw from."""
    steps: int = Field(default=20, ge=1)
    """Training steps, skipped ones included."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the trainer and the engine run."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision: `auto` is bfloat16 on CUDA and float32 on a CPU. Master weights are float32."""
    float32_logits: bool = False
    """Keep the output layer's product in float32, in trainer and engine alike. It narrows their gap in bfloat16."""
    rollout_batch_size: int = Field(default=2, ge=1)
    """Groups (tasks) per step."""
    n_samples_per_prompt: int = Field(default=8, ge=1)
    """Episodes per group."""
    over_sampling_groups: int = Field(default=0, ge=0)
    """Extra groups started, so that a step need not wait for its slowest."""
    max_replacement_groups: int = Field(default=8, ge=0)
    """Groups started per step in place of those that failed or were rejected."""
    max_staleness: int = Field(default=0, ge=0)
    """How many updates old a trained token may be. 0 is synchronous."""
    max_in_flight: int = Field(default=256, ge=1)
    """Episodes running at once. A custom rollout function is asked for a larger group in parts."""
    rollout_workers: int | None = Field(default=None, ge=0)
    """Child processes that play environments; 0 plays them in the main one, for a debugger.
    Default: 1, or 0 for a custom rollout function. With `[cluster]`, see `cluster.rollout_workers`."""
    worker_freeze_timeout_s: float = Field(default=120, ge=2)
    """A worker is replaced when one rollout has blocked its event loop this long, or past its own deadline."""
    worker_memory_mb: int | None = Field(default=None, ge=64)
    """A worker is replaced when it has grown this much since it started. Default: a quarter of its machine's memory."""
    rollout_timeout_s: float = Field(default=1800, gt=0)
    """An episode's deadline, less time spent on weight updates and behind other rollouts. If the model's own turns
    and commands used it up, the episode is truncated and graded. Otherwise it fails."""
    stall_warning_s: float = Field(default=120, gt=0)
    """When no group finishes for this long, say what the rollouts wait for."""
    shuffle: bool = True
    """Shuffle a finite taskset anew each epoch."""
    reward_key: str | None = None
    """Use this named reward instead of the weighted sum."""
    log_passrate: bool = True
    """Log `rollout/pass@k`."""
    pass_threshold: float = 1.0
    """The reward that counts as a pass, but for rounding."""
    checkpoint_interval: int = Field(default=10, ge=0)
    """Steps between checkpoints; 0 for none but the last."""
    checkpoint_minutes: float | None = Field(default=None, gt=0)
    """Also save when the last checkpoint is this old."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the latest checkpoints stay."""
    keep_best: str | None = None
    """A metric, such as `eval/key-lookup/pass@1`. The checkpoint with its highest value stays too."""
    keep_token_steps: int | None = Field(default=None, ge=0)
    """How many of the latest steps keep their tokens and messages. Default: all."""
    grace_period_s: float = Field(default=120, gt=0)
    """Time to save after SIGTERM, SIGUSR1 or Ctrl-C."""
    load_debug_rollout_data: Path | None = None
    """Train on the rollouts that this run trained on, with no engine."""
    tensorboard: bool = False
    """Write event files to `tensorboard/` in the run folder."""
    rollout_function_path: str = DEFAULT_ROLLOUT_FUNCTION
    """`fn(args, request)` returns one group per task."""
    dynamic_sampling_filter_path: str | None = None
    """`fn(args, group)` keeps or rejects a group."""
    rollout_sample_filter_path: str | None = None
    """`fn(args, groups)` sets `remove_sample`."""
    rollout_all_samples_process_path: str | None = None
    """`fn(args, groups)` sees every finished group."""
    custom_reward_post_process_path: str | None = None
    """`fn(args, groups)` sets `advantage`."""
    custom_convert_samples_to_train_data_path: str | None = None
    """`fn(args, samples)` returns the batch."""
    custom_loss_function_path: str | None = None
    """`fn(args, tokens)` returns a loss for each trained token."""
    task_sampler_path: str | None = None
    """A class that picks each next task, such as `harness.samplers.ByDifficulty`."""
    custom: dict[str, Any] = {}
    """Anything; hooks read it as `args.custom`."""
    env: list[EnvConfig] = []
    sampling: SamplingConfig = SamplingConfig()
    renderer: RendererConfig = RendererConfig()
    vision: VisionConfig = VisionConfig()
    rope_scaling: RopeScalingConfig | None = None
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    teacher: TeacherConfig = TeacherConfig()
    sft: SftConfig = SftConfig()
    eval: EvalConfig = EvalConfig()
    client: ClientConfig = ClientConfig()
    cluster: ClusterConfig | None = None
    wandb: WandbConfig = WandbConfig()

    @property
    def has_default_rollouts(self) -> bool:
        """This holds for a job's config however the path was spelt, as its plan respells it."""
        return self.rollout_function_path == DEFAULT_ROLLOUT_FUNCTION

    @property
    def eval_group_size(self) -> int:
        return self.eval.n_samples or self.n_samples_per_prompt

    def with_only_hook(self, key: str | None) -> Self:
        """Returns a copy for another process. Of the caller's own hooks, it holds only the one that runs there."""
        return self.model_copy(update={name: str(v) for name, v in self if isinstance(v, Inline) and name != key})

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_inline(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return value if isinstance(value, Inline) else validate(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for envs in (self.env, self.eval.envs):
            names = [env.name for env in envs]
            if twice := {name for name in names if names.count(name) > 1}:
                raise ValueError(f"two environments are called {twice.pop()!r}; give each a name")
        if self.cluster and self.engine.type != "sglang":
            raise ValueError("[cluster] needs engine.type = 'sglang'")
        return self
