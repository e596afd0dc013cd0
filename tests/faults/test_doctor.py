"""`headrace doctor` on a real cluster of several nodes, with a real all-reduce over gloo."""

import json

import psutil

from tests.clusters import RealCluster
from tests.commands import headrace


def test_every_node_is_tested_and_one_that_froze_is_named(no_cluster, tmp_path):
    (storage := tmp_path / "runs").mkdir()
    (storage / "keeps-the-folder").touch()
    cluster = RealCluster(head_cpus=1, forks="torch")
    try:
        cluster.add_node(1)
        cluster.add_node(1, hidden=storage)
        # Ray takes about a minute to give up on a frozen node, and lists it as alive until then.
        for process in psutil.Process(cluster.add_node(1).pid).children(recursive=True):
            process.suspend()
        environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
        options = {"environment": environment, "limits": {"doctor.run._CALL_SECONDS": 15}}
        done = headrace("doctor", f"storage={storage}", "--json", status=1, **options)
    finally:
        cluster.close()
    report = json.loads(done.stdout)
    failures = {(c["name"], c["node"]): c["detail"] for c in report["checks"] if not c["ok"]}
    assert report["ok"] is False
    assert failures.keys() == {("storage", "127.0.0.4"), ("node", "127.0.0.5")}, failures
    assert "is not shared with" in failures["storage", "127.0.0.4"]
    for name in ("matmul", "all-reduce"):
        nodes = {check["node"] for check in report["checks"] if check["name"] == name}
        assert nodes == {"127.0.0.2", "127.0.0.3", "127.0.0.4"}
    details = [check["detail"] for check in report["checks"] if check["name"] == "all-reduce"]
    assert all("best neighbour" in detail and "over all 3 ranks" in detail for detail in details)
    assert [path.name for path in storage.iterdir()] == ["keeps-the-folder"]
