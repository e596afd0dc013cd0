"""Nodes that share nothing but S3, and that come and go."""

import pytest

from headrace.pipeline.store.run import RunFolder
from tests.clusters import RealCluster, titled
from tests.faults.conftest import RUN, PacedProject
from tests.faults.test_processes import last_saves_before_restarts
from tests.recipes import events, tiny_recipe
from tests.reference import assert_follows_plain_loop
from tests.services import kill_tree


@pytest.fixture
def nodes(no_cluster):
    cluster = RealCluster(head_cpus=2, forks="deepspeed")
    yield cluster
    cluster.close()


def test_a_node_that_lags_is_named_and_left_out(no_cluster, tmp_path):
    cluster = RealCluster(head_cpus=2, forks="torch")
    project = PacedProject(tmp_path, {**cluster.environment, "RAY_ADDRESS": cluster.address})
    try:
        project.hurry()
        cluster.add_node(2, environment={"LAGS": "1"})  # three workers need both nodes
        launch = project.launch("cluster.workers=3", "cluster.zero=0", "train.steps=100000")
        launch.wait_for("Steadily slower than the rest")
        assert titled(cluster.nodes[1].pid, "RayTrainWorker")
        cluster.add_node(2)
        launch.wait_for("The node at 127.0.0.3 is left out")
        launch.wait_for("Starting ", 2)
        launch.wait_for_a_save()
        assert not titled(cluster.nodes[1].pid, "RayTrainWorker")
        assert launch.output.count("Starting ") == 2
    finally:
        project.close()
        cluster.close()


def test_a_run_follows_the_nodes(nodes, tmp_path, bucket):
    environment = {**nodes.environment, "RAY_ADDRESS": nodes.address}
    project, private = PacedProject(tmp_path, environment), tmp_path / "private"
    private.mkdir()
    corpus = (tmp_path / "corpus.jsonl").read_bytes()
    (private / "corpus.jsonl").write_bytes(corpus)
    RunFolder(bucket).storage.write("corpus.jsonl", corpus)
    keys = [f"storage={bucket}", f"data.sources.0.path={bucket}/corpus.jsonl"]
    keys += ["cluster.workers=[1,3]", "model.dropout=0"]
    second = nodes.add_node(2, hidden=private)
    try:
        for unshared, fix in (
            ([f"storage={private}"], "storage=s3://"),
            ([f"data.sources.0.path={private}/corpus.jsonl"], "Put it in a bucket"),
            (["mlflow.enabled=true", f"mlflow.uri=sqlite:///{private}/m.db"], "tracking server"),
        ):
            refusal = project.launch(*keys, *unshared).ends_with(2)
            assert "is not shared with the node at 127.0.0.3" in refusal
            assert fix in refusal

        launch = project.launch(*keys)
        launch.wait_for_a_save()
        kill_tree(second)
        launch.wait_for("Starting ", 2)
        launch.wait_for_a_save()
        third = nodes.add_node(2, hidden=private)
        launch.wait_for("There is room for more workers")
        launch.wait_for("Starting ", 3)
        launch.wait_for_a_save()
        third.terminate()  # as Kubernetes does to a pod; Ray then drains the node
        launch.wait_for("A node is being drained")
        project.hurry()
        output = launch.ends_with(0)
    finally:
        project.close()
    run = RunFolder(f"{bucket}/run")
    assert [attempt.layout["workers"] for attempt in run.journal.attempts()] == [3, 1, 3, 1]
    restarts = project.status(run.url)["resumed_from"]
    assert restarts == last_saves_before_restarts(output)
    # Neither the regrouping nor the drain loses a step.
    assert [e["step"] for e in events(run, "resize")] == restarts[1:]
    assert_follows_plain_loop(run, tiny_recipe(tmp_path, **RUN | {"model.dropout": 0}))
