"""DeepSpeed ZeRO, stages 1 to 3."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from headrace.models.base import LanguageModel
from headrace.models.errors import ModelError
from headrace.models.outputs import Loss
from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.train.engines.base import Engine, MicroBatch, detached
from headrace.pipeline.train.engines.copies import complete_gradients
from headrace.pipeline.train.engines.gradients import (
    AccumulatingReducer,
    Bucket,
    GradientReducer,
    ShardingReducer,
    assign_buckets,
    squared_norm,
)
from headrace.pipeline.train.mesh import ParallelMesh
from headrace.pipeline.train.optim.optimizer import Partition, Segment, ShardedOptimizer, Update
from headrace.pipeline.train.parameters import ParameterTable
from headrace.pipeline.train.patches.deepspeed import (
    import_deepspeed,
    keep_backward_hooks_in_order,
    replace_gradient_norm,
    use_process_group,
    wait_on_streams,
)

ZERO3_BUCKET_ELEMENTS = 100_000_000


class _OptimizerStandIn(torch.optim.Optimizer):
    """DeepSpeed takes the groups to partition from an optimizer, and at stage 3 calls its step."""

    def __init__(self, groups: list[list[nn.Parameter]], on_step: Callable[[], None]) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": 0.0})
        self._on_step = on_step

    def step(self, closure: Any = None) -> Any:
        self._on_step()


def _settings(recipe: Recipe, table: ParameterTable, dtype: torch.dtype, gpu: bool) -> Any:
    cluster = recipe.cluster
    zero: dict[str, Any] = {"stage": cluster.zero}
    if cluster.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": gpu}
    settings = {
        "zero_optimization": zero,
        # The loop owns the batch, and ShardedOptimizer the loss scale and the clipping.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it synchronizes the device
    }
    if cluster.zero < 3:
        # Blocks share one compiled graph, whose kernels assume the first block's alignment.
        zero["parameter_alignment"] = True
        return settings
    bucket = min(sum(info.local_numel for info in table.values()), ZERO3_BUCKET_ELEMENTS)
    whole = [info.local_numel for info in table.values() if info.placement == "replicated"]
    zero |= {
        "overlap_comm": gpu,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": 2 * ZERO3_BUCKET_ELEMENTS,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_param_persistence_threshold": max(whole, default=0),
    }
    if recipe.train.grad_precision == "fp32":
        settings |= {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    return settings


class _DeepSpeedEngine(Engine):
    def _initialize(self, recipe: Recipe, dtype: torch.dtype, optimizer: _OptimizerStandIn) -> None:
        model = self.model
        deepspeed = import_deepspeed(self.device.type)
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
        use_process_group(group := cast(dist.ProcessGroup, self.mesh.shard.process_group))
        settings = _settings(recipe, self.table, dtype, self.device.type == "cuda")
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for parameter in model.parameters():  # never written to, so they take no memory
            parameter.data = torch.empty(parameter.shape, dtype=dtype)
        if self.shards_weights:
            # A block is gathered whole: one collective, and no hooks inside its compiled graph.
            deepspeed.utils.set_z3_leaf_modules(model, list({type(b) for b in model.blocks}))
            deepspeed.zero.Init(model, group, config_dict_or_path=settings, dtype=dtype)
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=settings, dist_init_required=False
        )
        for name, buffer in model.named_buffers():  # DeepSpeed casts them to 16 bits
            buffer.data = buffers[name].to(self.device)

    def _new_optimizer(self, recipe: Recipe, parts: list[Partition], compiled: bool) -> None:
        for partition in parts:
            partition.weights.data.zero_()  # its padding would keep whatever the memory held
        self.optimizer = ShardedOptimizer(
            self.table, recipe.optim, self.mesh, parts, compiled=compiled
        )


class Zero12Engine(_DeepSpeedEngine):
    """DeepSpeed partitions the weights, keeps their fp32 copy and gathers them after each update.

    Its own gradient exchange is not used. That all-reduces where a reduce-scatter would do, and
    where ranks use different parameters it adds gradients to the wrong ones.
    """

    def __init__(
        self,
        model: LanguageModel,
        table: ParameterTable,
        mesh: ParallelMesh,
        device: torch.device,
        recipe: Recipe,
        dtype: torch.dtype,
        compiled: bool = False,
    ) -> None:
        super().__init__(model, table, mesh, device)
        # DeepSpeed cuts each group into one part for each rank. With a group for each bucket,
        # a bucket's reduce-scatter leaves every rank the gradient of just its own part.
        names = assign_buckets(table)
        groups = [[model.get_parameter(name) for name in bucket] for bucket in names]
        self._initialize(recipe, dtype, _OptimizerStandIn(groups, lambda: None))
        for hook in self._zero._grad_acc_hooks:
            hook.remove()
        buckets = [
            Bucket(group, [p.storage_offset() - flat.storage_offset() for p in group], len(flat))
            for group, flat in zip(groups, self._zero.bit16_groups_flat, strict=True)
        ]
        masters = self._zero.single_partition_of_fp32_groups
        partitions = list(map(self._partition, names, buckets, masters))
        self._new_optimizer(recipe, partitions, compiled)
        sum_type = torch.float32 if recipe.train.grad_precision == "fp32" else dtype
        self.reducer: GradientReducer
        if recipe.cluster.zero == 2 and (mesh.shard.size > 1 or recipe.cluster.offload):
            # With offload, DeepSpeed has made a gradient for each of them in host memory.
            sums = [
                torch.zeros_like(m, dtype=sum_type) if m.grad is None else m.grad for m in masters
            ]
            self.reducer = ShardingReducer(buckets, mesh, sum_type, sums)
        else:
            self.reducer = AccumulatingReducer(buckets, mesh, sum_type, scatters=True)

    def _partition(self, names: list[str], bucket: Bucket, master: Tensor) -> Partition:
        own, segments = self.mesh.shard.share(bucket.size), []
        for name, offset in zip(names, bucket.offsets, strict=True):
            start, end = (
                max(own.start, offset),
                min(own.stop, offset + self.table[name].local_numel),
            )
            if start < end:
                segments.append(Segment(name, start - offset, end - start, start - own.start))
        return Partition(names, master, segments)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.model(*inputs, **options)

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool = False) -> Loss:
        loss = self.loss(batch)
        self.reducer.backward(loss.total * weight, is_last)
        return detached(loss)

    def _step(self, update: Update, unused: frozenset[str]) -> Tensor:
        self.reducer.wait()
        if self.mesh.has_copies:
            slices = self.optimizer.slices(dict(enumerate(self.reducer.gradients)))
            norm = complete_gradients(slices, self.mesh, self.device)
        else:
            squares = squared_norm(self.reducer.gradients).to(self.device)
            norm = self.mesh.shard.all_reduce_sum(squares).sqrt()
        gradients = {}
        for index, summed in enumerate(self.reducer.gradients):
            offloaded = self.optimizer.partitions[index].weights.grad
            gradients[index] = summed.float() if offloaded is None else offloaded.copy_(summed)
        self.optimizer.apply(gradients, norm, update, unused)
        self._zero.update_lp_params()
        self.reducer.zero()
        return norm

    def load_weights(self) -> None:
        self._zero.update_lp_params()
        self._gather_frozen()


class Zero3Engine(_DeepSpeedEngine):
    """DeepSpeed gathers the weights for each pass, reduce-scatters the gradients and steps."""

    shards_weights = True

    def __init__(
        self,
        model: LanguageModel,
        table: ParameterTable,
        mesh: ParallelMesh,
        device: torch.device,
        recipe: Recipe,
        dtype: torch.dtype,
        compiled: bool = False,
    ) -> None:
        super().__init__(model, table, mesh, device)
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._stand_in = _OptimizerStandIn([list(trainable.values())], self._apply)
        self._initialize(recipe, dtype, self._stand_in)
        keep_backward_hooks_in_order(model.blocks)
        self.forward_timer.time_only(model.blocks)
        if device.type == "cuda" and not recipe.cluster.offload:
            wait_on_streams(self._zero)
        # DeepSpeed cuts every parameter into one padded part for each rank.
        partitions = [Partition([], flat, []) for flat in self._zero.fp32_partitioned_groups_flat]
        for name, parameter in trainable.items():
            index, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            own = mesh.shard.share(table[name].local_numel)
            partitions[index].names.append(name)
            if own.stop > own.start:
                segment = Segment(name, own.start, own.stop - own.start, offset)
                partitions[index].segments.append(segment)
        self._new_optimizer(recipe, partitions, compiled)
        self._request = Update(0.0), frozenset[str]()
        if mesh.has_copies:
            replace_gradient_norm(self._zero, self._complete_gradients)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._engine(*inputs, **options)

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool = False) -> Loss:
        loss = self.loss(batch)
        # DeepSpeed takes the mean over the ranks, and the weight is meant for their sum.
        self._engine.backward(loss.total * (weight * self.mesh.shard.size), scale_wrt_gas=False)
        return detached(loss)

    def _check_used_by_some(self, names: frozenset[str]) -> None:
        in_blocks = set(self.model.blocks.parameters())
        if outside := [name for name in names if self.model.get_parameter(name) not in in_blocks]:
            raise ModelError(
                f"model.arch: only some workers used {min(outside)}, and ZeRO-3 allows that only "
                "inside a block. Move it into one, or set cluster.zero to 0, 1 or 2."
            )

    def _step(self, update: Update, unused: frozenset[str]) -> Tensor:
        self._request = update, unused
        self._engine.step()
        return self._norm(
            self._zero._global_grad_norm if self._engine.was_step_applied() else math.inf
        )

    def _complete_gradients(self) -> Tensor:
        """DeepSpeed calls this once a step, when it has summed them among its own ranks."""
        partitions = self.optimizer.partitions
        if self._zero.offload_optimizer:
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # they are on their way to the host
            flats = [cast(Tensor, partition.weights.grad) for partition in partitions]
            slices = self.optimizer.slices(dict(enumerate(flats)))
        else:
            padded = {
                parameter: share
                for index, group in enumerate(self._zero.fp16_groups)
                for parameter, share in zip(
                    group, self._zero.averaged_gradients[index], strict=True
                )
            }
            slices = [
                (self.table[name], padded[self.model.get_parameter(name)][: len(shard.weight)])
                for name, shard in self.optimizer.shards.items()
            ]
        return complete_gradients(slices, self.mesh, self.device)

    def _apply(self) -> None:
        """DeepSpeed calls this for one partition at a time, and only that one has a gradient."""
        (flat,) = self._stand_in.param_groups[0]["params"]
        index = next(i for i, p in enumerate(self.optimizer.partitions) if p.weights is flat)
        norm = self._norm(self._zero._global_grad_norm)
        self.optimizer.apply({index: flat.grad}, norm, *self._request)

    def _norm(self, value: Tensor | float) -> Tensor:
        return torch.as_tensor(value).to(self.device, torch.float32).reshape(())

    @torch.no_grad()
    def load_weights(self) -> None:
        self._zero._partition_all_parameters()
        for index in range(len(self.optimizer.partitions)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        for name, share in self._frozen.items():
            self.model.get_parameter(name).ds_tensor[: len(share)] = share  # type: ignore[attr-defined]
        if whole := self._zero.persistent_parameters:
            whole[0].all_gather(whole)
