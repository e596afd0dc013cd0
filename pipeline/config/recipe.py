"""The recipe: everything that decides a run, and where it runs and reports."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from headrace.common.plugins import is_reference
from headrace.pipeline.config.data import DataConfig, EvalConfig
from headrace.pipeline.config.fields import Count, Section, Timeout, Whole
from headrace.pipeline.config.optim import OptimConfig
from headrace.pipeline.secrets import MASK, keep_secret

DEFAULT_STEPS = 1000
DEGREES = ("tensor_parallel", "context_parallel", "expert_parallel", "replicas")
"""The keys of `cluster` that say how the workers share the work."""
LATEST_DEFAULTS = 2
"""Raise it in a release that changes a default, a sizing rule or a built-in recipe."""


class Ramp(Section):
    """A batch that doubles until it reaches `train.batch_size`."""

    start: Count = 1
    """Rows in the first step."""
    every: Count
    """Steps between doublings."""


class CountedLength(Section):
    """The length that `train.epochs` gave when the run began."""

    steps: Count
    """The run's length in steps."""
    exact: bool = True
    """False if the corpus was too large to count, and this is an estimate."""


class TrainConfig(Section):
    """The length of the run, the batch size and the precision."""

    steps: Count | None = None
    """The number of optimizer steps, which the learning-rate schedule spans. 1,000 if no length is
    set."""
    tokens: Count | None = None
    """Instead of `steps`: train on this many tokens, such as `10B`."""
    epochs: Count | Annotated[float, Field(gt=0, le=1e6, strict=True)] | None = None
    """Instead of `steps`: train until each source has been read this many times."""
    counted: CountedLength | None = None
    """Headrace stores the result of `epochs` here. A value that you set is ignored."""
    batch_size: Count = 512
    """The global batch size: rows (sequences) per optimizer step, over all workers."""
    ramp: Ramp | None = None
    """Start with a smaller batch, and double it until it reaches `batch_size`."""
    micro_batch: Count | Literal["auto"] = "auto"
    """Rows per forward pass on one worker. Gradients accumulate up to `batch_size`. `auto` looks
    for the largest that fits a GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`fp32`, `bf16`, `fp16` with loss scaling, or `fp8`, which is bf16 with the blocks' matrix
    multiplications in 8 bits. `auto` is fp32 on a CPU, and bf16 elsewhere. Master weights are
    always fp32."""
    fp8_head: bool = False
    """With `precision: fp8`, run the output head's matrix multiplications in 8 bits too."""
    grad_precision: Literal["fp32", "half"] = "fp32"
    """The precision in which ZeRO sums 16-bit gradients. `half` saves memory and traffic, but
    rounds away small contributions. With `cluster.zero: 0`, sums are always fp32."""
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile`. `auto` does so on a GPU, and for a long run of `llama` on a CPU."""
    compile_scope: Literal["blocks", "model"] = "blocks"
    """`blocks` compiles one graph that the blocks share. `model` compiles the whole model, which
    takes longer to start and does not work with ZeRO-3."""
    document_attention: Literal["flex", "varlen"] = "flex"
    """The GPU kernel for attention with document masks: FlexAttention (`flex`), or variable-length
    flash attention (`varlen`), which does not support fp32."""
    z_loss: float = Field(default=0.0, ge=0, le=1)
    """The weight of the z-loss, the squared logsumexp of the logits, which keeps them from
    drifting. PaLM used 1e-4. It is logged as `z_loss`, and is not part of `loss`."""
    stop_at: Count | None = None
    """Save and exit after this step. The schedule is unchanged."""
    skip: list[Count | tuple[Count, Count]] = []
    """Skip the batches of these steps, or `[first, last]` ranges. Later batches come earlier, and
    so do the changes of `ramp` and `data.mixtures`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError("set steps or tokens, not both")
        if self.epochs and (self.steps or self.tokens):
            raise ValueError(f"set epochs or {'steps' if self.steps else 'tokens'}, not both")
        if self.ramp and self.ramp.start > self.batch_size:
            raise ValueError(
                f"ramp.start ({self.ramp.start}) is above batch_size ({self.batch_size})"
            )
        if self.fp8_head and self.precision != "fp8":
            raise ValueError("fp8_head needs precision: fp8")
        if self.document_attention == "varlen" and self.precision == "fp32":
            raise ValueError("document_attention: varlen has no fp32 kernel; use flex, or bf16")
        for first, last in self.skip_ranges:
            if first > last:
                raise ValueError(f"the skip range [{first}, {last}] ends before it starts")
        return self

    @property
    def skip_ranges(self) -> list[tuple[int, int]]:
        return sorted((entry, entry) if isinstance(entry, int) else entry for entry in self.skip)


class GuardConfig(Section):
    """Protection against loss spikes and non-finite gradients."""

    max_skipped: Count = 20
    """Stop the run when this many updates in a row were skipped."""
    spike: Literal["skip", "rollback"] | None = None
    """On a loss spike, `skip` the update, or `rollback` to a checkpoint and skip the batches that
    caused it. Null is off."""
    window: Annotated[Count, Field(ge=4)] = 100
    """Compare each loss with this many earlier steps. No spike is detected before there are that
    many."""
    sigmas: float = Field(default=6.0, gt=0)
    """A spike is a loss this many standard deviations above the window's mean."""
    lookback: Whole = 5
    """A rollback also skips this many batches before the spike."""
    max_rollbacks: Count = 10
    """Stop the run if it needs more rollbacks than this."""


class ClusterConfig(Section):
    """The hardware and the parallelism. These keys change the result only by rounding."""

    workers: Count | tuple[Count, Count] | Literal["auto"] = "auto"
    """The number of training processes, or `[min, max]` to resize as nodes come and go. `auto` is
    one for each free GPU, or one on a CPU."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """`cpu`, `cuda` or `xla`. `auto` is `cuda` if the cluster has GPUs, and else `cpu`."""
    threads: Count | Literal["auto"] = "auto"
    """CPU threads of each worker. `auto` shares a node's cores among its workers."""
    zero: Annotated[Whole, Field(le=3)] = 1
    """DeepSpeed's ZeRO stage, or 0 for plain PyTorch."""
    tensor_parallel: Count = 1
    """The number of workers that each layer's matrices, and the vocabulary, are split across."""
    context_parallel: Count = 1
    """The number of workers that each sequence is split across, for long contexts."""
    expert_parallel: Count = 1
    """The number of workers that each layer's experts are split across."""
    replicas: Count = 1
    """Hybrid sharding: keep this many copies of the state that ZeRO shards, each on its own group
    of workers, such as a node. The groups exchange gradients once a step."""
    offload: bool = False
    """Keep the optimizer's state in host memory. Needs a ZeRO stage."""
    activation_checkpointing: bool | Literal["selective"] = False
    """Save memory by recomputing in the backward pass. `true` recomputes each block. `selective`
    keeps the results of matrix products and attention, and recomputes only the rest."""
    max_failures: Whole = 3
    """Give up after this many restarts in a row without a new checkpoint."""
    stall_seconds: Timeout = 600
    """Restart the workers when they make no progress for this long."""
    verify_every: Whole = 1000
    """Check that the ranks' copies of the weights still agree, every this many steps and before
    each save. If they differ, the run goes back to its last checkpoint. 0 is off, and is the
    default with `defaults: 1`."""
    wait_seconds: float = Field(default=1800, gt=0)
    """Give up when the cluster has had no room for the workers for this long."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if isinstance(self.workers, tuple) and self.workers[0] > self.workers[1]:
            raise ValueError(f"workers is [min, max], but {list(self.workers)} has min above max")
        if self.offload and self.zero == 0:
            raise ValueError("offload needs zero: 1, 2 or 3")
        if self.device == "xla" and self.zero != 0:
            raise ValueError("device: xla needs zero: 0, since DeepSpeed has no XLA back end")
        for key in DEGREES:
            if self.device == "xla" and getattr(self, key) > 1:
                raise ValueError(f"{key} is 1 on XLA, which is only data-parallel")
        return self

    @property
    def may_use_gpus(self) -> bool:
        return self.device in ("auto", "cuda")


class CheckpointConfig(Section):
    """When to save, and what to keep. The last step is always saved."""

    every: Whole = 500
    """Save every this many steps. 0 is off."""
    minutes: Annotated[float, Field(gt=0)] | Literal["auto"] | None = None
    """Also save when this many minutes have passed since the last save. `auto` chooses the interval
    from the measured cost of a save and the run's failure rate."""
    keep: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_every: Whole = 0
    """Also save every this many steps, and never delete those checkpoints."""
    keep_at: list[Count] = []
    """Also save at these steps, and never delete those checkpoints. Useful for branches."""
    keep_best: bool = False
    """Also save whenever the held-out loss improves, and keep the best."""
    outage_seconds: Timeout = 1800
    """Give up when the storage has been down for this long."""


class SampleConfig(Section):
    """Text generated during training."""

    every: Whole = 0
    """Sample every this many steps, and at the last. 0 is off."""
    prompts: list[str] = []
    """Texts to continue. With none, samples start from end-of-text."""
    count: Annotated[Count, Field(le=64)] = 1
    """The number of samples for each prompt."""
    max_tokens: Annotated[Count, Field(le=8192)] = 128
    """The most tokens to generate for each sample."""
    temperature: float = Field(default=0.8, ge=0)
    """The sampling temperature. 0 is greedy."""


class MlflowConfig(Section):
    """Logging to MLflow."""

    enabled: bool = True
    """False turns logging to MLflow off during training. `headrace ui` can import the run later."""
    uri: str | None = None
    """A tracking URI. Null is `MLFLOW_TRACKING_URI`, or else `<storage>/mlflow.db`."""
    experiment: str = Field(default="headrace", min_length=1)
    """The experiment that holds the run."""


class NotifyConfig(Section):
    """Notifications about the run."""

    url: str | None = None
    """A webhook, such as Slack's, that gets a JSON POST when the run finishes, fails, restarts or
    rolls back. Null is `HEADRACE_NOTIFY_URL`, if that is set. The URL is masked wherever it is
    stored or shown."""

    @model_validator(mode="before")
    @classmethod
    def _is_secret(cls, keys: Any) -> Any:
        for value in keys.values() if isinstance(keys, dict) else [keys]:
            keep_secret(str(value))  # first, since an error quotes what it was given
        return keys

    @field_validator("url")
    @classmethod
    def _is_a_web_address(cls, url: str | None) -> str | None:
        if url not in (None, MASK) and not re.fullmatch(r"https?://[^\s/]\S*", url or ""):
            raise ValueError("should start with https:// or http://")
        return url


class ProfileConfig(Section):
    """Profiling and diagnostics. Each of them slows training."""

    step: Count | None = None
    """Profile the first worker from this step, and write the trace to the run's `profiles/` folder.
    Null is off."""
    steps: Annotated[Count, Field(le=100)] = 3
    """How many steps to trace."""
    norms_every: Whole = 0
    """Log each layer's gradient and weight norm every this many steps. 0 is off."""


class Recipe(Section):
    """The run's name, where it is stored, and what it starts from."""

    extends: str | None = Field(default=None, exclude=True)
    """Inherit the keys of a built-in recipe, or of a file relative to this one. Mappings are
    merged, lists are replaced, and null removes an inherited key."""
    defaults: Annotated[int, Field(ge=1, le=LATEST_DEFAULTS, strict=True)] = LATEST_DEFAULTS
    """Which release's defaults, sizing rules and built-in recipes apply: 1 is release 0.1, and 2 is
    release 0.2. A run keeps the value that it began with."""
    name: str = "run"
    """The name of the run's folder in `storage`. By default, the recipe's name."""
    storage: str = Field(default="runs", min_length=1)
    """Where runs are stored: a folder, `s3://...` or `gs://...`."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Decides the initial weights, the data order and dropout."""
    init_from: str | None = None
    """Start from this model's architecture, weights and tokenizer: a run, a Hugging Face folder or
    a hub id."""
    branch_from: str | None = None
    """Continue another run from `RUN@STEP`, with its weights, optimizer state, step and data
    position."""
    size: Annotated[int, Field(ge=1, strict=True)] | None = None
    """Sets the scale of the run, as a number of layers. The width, heads, tokens, batch size and
    learning rate are derived from it, unless the recipe sets them."""
    tags: dict[Annotated[str, Field(min_length=1)], str] = {}
    """Labels of your own, which MLflow shows as the run's tags."""
    callbacks: list[dict[str, JsonValue]] = []
    """Your own `headrace.Callback` classes, each as `module:Class` or as
    `{class: module:Class, option: value}`."""
    model: dict[str, Any] = {}
    """`arch`, and that architecture's keys. See [models](models.md)."""
    data: DataConfig
    train: TrainConfig = Field(default_factory=TrainConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    guard: GuardConfig = Field(default_factory=GuardConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    sample: SampleConfig = Field(default_factory=SampleConfig)
    mlflow: MlflowConfig = Field(default_factory=MlflowConfig)
    notify: NotifyConfig = Field(default_factory=NotifyConfig)
    # A stored recipe that does not end in this section is taken to be cut.
    profile: ProfileConfig = Field(default_factory=ProfileConfig)

    @model_validator(mode="before")
    @classmethod
    def _keeps_first_defaults(cls, keys: Any) -> Any:
        """0.1.0 trained models whose weights drift apart between ranks."""
        if isinstance(keys, dict) and keys.get("defaults") == 1:
            cluster = keys.get("cluster", {})
            if isinstance(cluster, dict):
                return keys | {"cluster": {"verify_every": 0, **cluster}}
        return keys

    @field_validator("name")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        if name.strip(". ") == "" or any(c in "/\\@" or not c.isprintable() for c in name):
            raise ValueError("should be a folder's name, without /, \\ or @")
        return name

    @field_validator("tags", mode="before")
    @classmethod
    def _flags_are_text(cls, tags: Any) -> Any:
        if not isinstance(tags, dict):
            return tags
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in tags.items()}

    @field_validator("callbacks", mode="before")
    @classmethod
    def _name_a_class(cls, entries: Any) -> Any:
        if not isinstance(entries, list | tuple):
            return entries
        entries = [{"class": entry} if isinstance(entry, str) else entry for entry in entries]
        if not all(isinstance(e, dict) and is_reference(str(e.get("class"))) for e in entries):
            raise ValueError("each should be module:Class, or {class: module:Class, option: value}")
        return entries

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.optim.rewarmup and not self.branch_from:
            raise ValueError("optim.rewarmup goes with branch_from. Other runs use optim.warmup")
        if re.search(r"@\d+(,\d+)+$", self.branch_from or ""):
            raise ValueError("branch_from takes one step. For the mean of several, use init_from")
        if self.optim.name == "muon" and self.cluster.offload:
            raise ValueError("optim.name: muon does not work with cluster.offload")
        if self.train.compile_scope == "model" and self.cluster.zero == 3:
            raise ValueError("train.compile_scope is blocks under ZeRO-3, which gathers by block")
        if self.cluster.device == "xla" and self.cluster.activation_checkpointing == "selective":
            raise ValueError("cluster.activation_checkpointing is true or false on XLA")
        if self.cluster.device == "xla" and self.train.precision in ("fp16", "fp8"):
            raise ValueError("train.precision is fp32 or bf16 on XLA")
        return self

    def rows_at(self, step: int) -> int:
        """The batch size of a step."""
        ramp, cap = self.train.ramp, self.train.batch_size
        if ramp is None:
            return cap
        return min(cap, ramp.start << min((step - 1) // ramp.every, cap.bit_length()))

    @property
    def total_steps(self) -> int:
        """The horizon of the schedule."""
        if self.train.epochs:
            assert self.train.counted, "train.epochs is counted by `load_for_run`"
            return self.train.counted.steps
        if self.train.tokens is None:
            return self.train.steps or DEFAULT_STEPS
        steps, rows_left = 0, -(-self.train.tokens // self.data.seq_len)
        while (ramp := self.train.ramp) and self.rows_at(steps + 1) < self.train.batch_size:
            stage_rows = ramp.every * self.rows_at(steps + 1)
            if stage_rows >= rows_left:
                break
            steps, rows_left = steps + ramp.every, rows_left - stage_rows
        return steps + -(-rows_left // self.rows_at(steps + 1))
