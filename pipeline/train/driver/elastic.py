"""Fits the workers to the nodes that are there, and notices when that should change."""

import time
from collections.abc import Callable, Collection

from headrace.pipeline.config.recipe import Recipe
from headrace.pipeline.errors import RunError
from headrace.pipeline.train.driver.cluster import Cluster
from headrace.pipeline.train.driver.node_health import NodeStrikes
from headrace.pipeline.train.driver.placement import WorkerResources, assign_nodes
from headrace.pipeline.train.layout import (
    Layout,
    Resources,
    fewest_actors,
    fit_layout,
    group_size,
    idle_gpus_notice,
    worker_range,
)

_CHECK_SECONDS = 1.0
# Nodes tend to arrive together, and resources that were just freed take a moment to show.
_SETTLE_SECONDS = 5.0


class ElasticScheduler:
    def __init__(
        self,
        cluster: Cluster,
        recipe: Recipe,
        check_nodes: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._cluster, self._recipe, self._device = cluster, recipe, cluster.device
        self._check_nodes, self._say = check_nodes, say
        self._accelerated = cluster.max_resources().accelerators(cluster.device) is not None
        self._last_check, self._spare_since = 0.0, 0.0
        self._assigned: tuple[str, ...] = ()
        self._avoided: tuple[str, ...] = ()
        self.strikes = NodeStrikes()
        """The supervisor adds to these."""
        self.kept_cpus: Callable[[], dict[str, int]] = dict
        """By node, those of the data actors that the next attempt will keep."""
        self.resize_reason: str | None = None
        """Why the workers should save and be started anew."""

    @property
    def worker_resources(self) -> WorkerResources:
        """For the layout that `wait_for_resources` last gave."""
        # No CPU beside an accelerator: data actors that came first could leave none on its node.
        if self._accelerated:
            each = {"GPU" if self._device == "cuda" else "TPU": 1, "CPU": 0}
            return WorkerResources(each, self._assigned, self._avoided)
        return WorkerResources({"CPU": 1}, avoided=self._avoided)

    def wait_for_resources(self, should_stop: Callable[[], bool]) -> Layout | None:
        """None if told to stop first."""
        try:
            return self._wait_for_resources(should_stop)
        finally:
            self._cluster.kept_cpus = {}

    def _wait_for_resources(self, should_stop: Callable[[], bool]) -> Layout | None:
        self.resize_reason, self._spare_since, began = None, 0.0, time.monotonic()
        self._ask_autoscaler()
        has_said = False
        while not should_stop():
            # Each time: Ray learns late that a node has died, and then moves its data actors.
            self._cluster.kept_cpus = self.kept_cpus()
            waited = time.monotonic() - began
            layout = self._fit(self._cluster.free_resources())
            if layout and (waited > _SETTLE_SECONDS or self._cannot_improve(layout)):
                # The check waits on a node that has just died until Ray knows that it has.
                before = self._cluster.resources()
                self._check_nodes()
                self._avoid_suspects(layout)
                if self._cluster.resources() == before and self._assign(layout):
                    self._note_idle_gpus(layout)
                    return layout
            if waited > self._recipe.cluster.wait_seconds:
                raise RunError(
                    f"The cluster had no room for the workers for {waited:.0f} s "
                    "(cluster.wait_seconds). The same command continues the run."
                )
            if waited > _SETTLE_SECONDS and not has_said:
                free, has_said = self._cluster.free_resources(), True
                self._say(f"Waiting for room: {free.cpus} CPUs and {free.gpus} GPUs are free.")
            time.sleep(0.2)
        return None

    def wants_resize(self, layout: Layout, nodes: set[str]) -> bool:
        """`nodes` are those that hold workers."""
        now = time.monotonic()
        if self.resize_reason is None and now - self._last_check >= _CHECK_SECONDS:
            self._last_check = now
            if nodes & self._cluster.draining():
                self.resize_reason = "A node is being drained, so the workers saved and will move."
            elif not nodes and set(self._assigned) - self._cluster.free_gpus_by_node().keys():
                self.resize_reason = "A node left before the workers had started on it."
            elif self._can_leave(nodes.intersection(self.strikes.suspects), layout):
                self.resize_reason = (
                    "A node keeps lagging or failing, so the workers saved and will move."
                )
            elif not nodes and self._avoided and not self._fits_without(self._avoided, layout):
                self.resize_reason = "A node left before the workers had started on it."
            elif not (nodes and self._has_room_for_more(layout)):
                self._spare_since = 0.0
            elif not self._spare_since:
                self._spare_since = now
            elif now - self._spare_since > _SETTLE_SECONDS:
                self.resize_reason = (
                    "There is room for more workers, so they saved and will regroup."
                )
        return self.resize_reason is not None

    def _cannot_improve(self, layout: Layout) -> bool:
        """Whether waiting for the last attempt's resources to be freed would change nothing."""
        whole, suspects = self._cluster.resources(), self.strikes.suspects
        is_free_elsewhere = self._cluster.free_resources(suspects) == self._cluster.resources(
            suspects
        )
        return layout == self._fit(whole) and (not suspects or is_free_elsewhere)

    def _avoid_suspects(self, layout: Layout) -> None:
        """As many as the others have room to stand in for."""
        before, self._avoided = self._avoided, ()
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in self._cluster.nodes()}
        for node in filter(hosts.__contains__, self.strikes.suspects):
            if self._has_workers(self._cluster.free_resources([*self._avoided, node]), layout):
                self._avoided += (node,)
                if node not in before:
                    self._say(
                        f"The node at {hosts[node]} is left out: it keeps lagging or failing."
                    )

    def _can_leave(self, suspects: set[str], layout: Layout) -> bool:
        """Whether the workers would fit without one of these, once they have freed their own."""
        for node in suspects:
            everywhere, elsewhere = (self._cluster.resources(out) for out in ((), [node]))
            free = self._cluster.free_resources([*self._avoided, node])
            if self._slots(free) >= min(
                self._slots(everywhere) - self._slots(elsewhere), layout.workers
            ):
                return self._fits_without([*self._avoided, node], layout)
        return False

    def _slots(self, resources: Resources) -> int:
        return (resources.accelerators(self._device) or 0) if self._accelerated else resources.cpus

    def _fits_without(self, nodes: Collection[str], layout: Layout) -> bool:
        return self._has_workers(self._cluster.resources(nodes), layout)

    def _has_workers(self, resources: Resources, layout: Layout) -> bool:
        fitting = self._fit(resources)
        return fitting is not None and fitting.workers >= layout.workers

    def _has_room_for_more(self, layout: Layout) -> bool:
        if layout.workers >= worker_range(self._recipe, self._accelerated)[1]:
            return False
        free, whole = self._cluster.free_resources(), self._fit(self._cluster.resources())
        free = free.in_groups_of(layout.tensor_parallel)
        spare = self._slots(free)
        return bool(
            spare >= group_size(layout.degrees) and whole and whole.workers > layout.workers
        )

    def _assign(self, layout: Layout) -> bool:
        """Chooses nodes where tensor groups need it. False if the room has gone meanwhile."""
        if self._device != "cuda" or layout.tensor_parallel == 1:
            return True
        free = {
            n: g for n, g in self._cluster.free_gpus_by_node().items() if n not in self._avoided
        }
        self._assigned = assign_nodes(free, layout.workers, layout.tensor_parallel)
        return len(self._assigned) == layout.workers

    def _note_idle_gpus(self, layout: Layout) -> None:
        if notice := idle_gpus_notice(self._recipe, layout, self._cluster.free_resources().gpus):
            self._say(notice)

    def _fit(self, resources: Resources) -> Layout | None:
        if self._accelerated and not resources.accelerators(self._device):
            return None
        return fit_layout(self._recipe, self._device, resources)

    def _ask_autoscaler(self) -> None:
        """`auto` takes the GPUs that are there, and never makes a cluster grow beyond a group."""
        workers, actors = worker_range(self._recipe, False)[1], fewest_actors(self._recipe)
        together = self._recipe.cluster.tensor_parallel if self._accelerated else 1
        bundle = {name: n * together for name, n in self.worker_resources.each.items() if n}
        self._cluster.request_resources([bundle] * (workers // together) + [{"CPU": 1}] * actors)
