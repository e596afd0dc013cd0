"""Every rendered overlay, on a real kube-apiserver with KubeRay's CRDs."""

import copy
import gzip
import json
import os
import re
import shlex
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.train.layout import Resources, choose_device, fit_layout
from headrace.pipeline.train.patches.autoscaler import limits_of_ray_cluster
from headrace.pipeline.version import VERSION
from tests.k8s.tools import FOLDERS, named, pod_specs, ray_cluster, rendered, tool
from tests.services import ROOT, free_port, kill_tree, serving, wait_until

NAMESPACE = {
    "apiVersion": "v1",
    "kind": "Namespace",
    "metadata": {
        "name": "headrace",
        "labels": {"pod-security.kubernetes.io/enforce": "restricted"},
    },
}


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    """Asks the API server whether it would take some objects. Gives its complaints."""
    assert "KUBERAY_CRDS" in os.environ, "KUBERAY_CRDS must name a folder with KubeRay's CRDs"
    files = [
        f for f in Path(os.environ["KUBERAY_CRDS"]).iterdir() if re.search(r"\.(json|yaml)", f.name)
    ]
    crds = [
        yaml.load(
            (gzip.decompress if f.suffix == ".gz" else bytes)(f.read_bytes()), yaml.CSafeLoader
        )
        for f in files
    ]
    assert {"RayJob", "RayCluster"} <= {crd["spec"]["names"]["kind"] for crd in crds}
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), uuid.uuid4().hex, free_port()
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "key").write_bytes(key)

    def kubectl(*arguments, objects=()):
        access = [f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--cache-dir={folder}"]
        command = [tool("kubectl"), *access, "--insecure-skip-tls-verify", *arguments]
        content = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        environment = os.environ | {"KUBECONFIG": os.devnull}
        done = subprocess.run(
            command, input=content, env=environment, capture_output=True, text=True
        )
        return done.stderr if done.returncode else ""

    store = [tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync", "--log-level=error"]
    store += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    api = [tool("kube-apiserver"), f"--etcd-servers={etcd}", f"--secure-port={port}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--cert-dir={folder}"]
    api += ["--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens"]
    api += [f"--service-account-{kind}-file={folder}/key" for kind in ("key", "signing-key")]
    api += ["--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount"]
    api += ["--service-cluster-ip-range=10.0.0.0/24"]
    with serving([*store, f"--listen-peer-urls={peer}"], f"{etcd}/health"):
        server = subprocess.Popen(api, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: not kubectl("get", "--raw=/readyz"))
            assert kubectl("apply", "--server-side", "-f-", objects=[NAMESPACE, *crds]) == ""
            wait_until(lambda: not kubectl("wait", "--for=condition=Established", "crd", "--all"))
            dry_run = ["create", "--dry-run=server", "--validate=strict", "-n", "headrace", "-f-"]
            yield lambda objects: kubectl(*dry_run, objects=objects)
        finally:
            kill_tree(server)


def as_pods(specs):
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{n}"}, "spec": spec}
        for n, spec in enumerate(specs)
    ]


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_api_server_takes_it_and_its_pods_as_restricted(submit, folder):
    assert submit(rendered(folder)) == ""
    assert submit(as_pods(pod_specs(rendered(folder)))) == ""


def test_the_api_server_refuses_what_is_wrong(submit):
    documents = copy.deepcopy(rendered("job"))
    named(documents, "RayJob")["spec"]["backofLimit"] = 1
    assert "backofLimit" in submit(documents)
    head, gpu, *_ = pod_specs(documents)
    del head["volumes"], gpu["securityContext"]
    assert "volumeMounts" in submit(as_pods([head]))
    assert "runAsNonRoot" in submit(as_pods([gpu]))


@pytest.mark.parametrize("folder", FOLDERS)
def test_what_the_api_server_does_not_check(folder):
    documents, cluster = rendered(folder), ray_cluster(rendered(folder))
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert not {"Secret", "Ingress"} & {document["kind"] for document in documents}
    for document in documents:
        assert len(document["metadata"]["name"]) <= 47
        assert document["metadata"]["namespace"] == "headrace"
        if document["kind"] == "Service":
            assert document["spec"].get("type", "ClusterIP") == "ClusterIP"
    for container in (c for spec in pod_specs(documents) for c in spec["containers"]):
        assert ":" in container["image"]
        assert not container["image"].startswith("minio/")  # it has left Docker Hub
        assert not container["image"].startswith("headrace") or container["image"].endswith(VERSION)
        assert all(
            {"cpu", "memory"} <= container["resources"][k].keys() for k in ("requests", "limits")
        )


def test_the_rdma_overlay_gives_a_device_to_the_gpu_pods_alone():
    containers = [c for spec in pod_specs(rendered("overlays/rdma")) for c in spec["containers"]]
    for resources in (container["resources"] for container in containers):
        for amounts in (resources["requests"], resources["limits"]):
            assert ("rdma/rdma_shared_device_a" in amounts) == ("nvidia.com/gpu" in amounts)
    assert any("nvidia.com/gpu" in container["resources"]["limits"] for container in containers)


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "cluster"])
def test_the_recipe_fits_the_groups_that_a_job_starts_with(folder):
    documents = rendered(folder)
    job = named(documents, "RayJob")["spec"]
    assert job["shutdownAfterJobFinishes"] and job["backoffLimit"] > 0
    assert not (job.get("suspend") and job["rayClusterSpec"].get("enableInTreeAutoscaling"))
    keys = yaml.safe_load(named(documents, "ConfigMap", "headrace-recipe")["data"]["recipe.yaml"])
    recipe, cpus, gpus = load_recipe(keys, shlex.split(job["entrypoint"])[3:]), 0, 0
    for group in job["rayClusterSpec"]["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        cpus += group["replicas"] * int(group["rayStartParams"]["num-cpus"])
        gpus += group["replicas"] * limits.get("nvidia.com/gpu", 0)
    assert fit_layout(recipe, choose_device(recipe, Resources(cpus, gpus)), Resources(cpus, gpus))


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "cluster"])
def test_neither_an_evicted_submitter_nor_a_dead_heads_node_ends_the_job(folder):
    documents = rendered(folder)
    assert named(documents, "RayJob")["spec"]["submitterConfig"]["backoffLimit"] >= 100
    waits = {
        each["key"]: each["tolerationSeconds"] for each in pod_specs(documents)[0]["tolerations"]
    }
    for state in ("not-ready", "unreachable"):
        assert waits[f"node.kubernetes.io/{state}"] < 300  # the operator's default patience


def test_the_spot_overlay_may_grow_to_the_workers_that_it_asks_for():
    def limits(folder):
        resource = {
            "metadata": {"name": "a", "namespace": "b"},
            "spec": ray_cluster(rendered(folder)),
        }
        return limits_of_ray_cluster(resource)

    assert (limits("overlays/spot")["GPU"], limits("overlays/spot")["CPU"]) == (8, 4)
    assert limits("job") == {}


@pytest.mark.parametrize(
    ("labels", "is_admitted"),
    [
        ({"name": "kuberay-operator", "instance": "kuberay-operator"}, True),  # by Helm
        ({"name": "kuberay", "component": "kuberay-operator"}, True),  # by kustomize
        ({"name": "kuberay", "created-by": "kuberay-operator"}, False),  # another cluster's pod
    ],
)
def test_the_network_policy_admits_the_operator_however_it_was_installed(labels, is_admitted):
    labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
    peers = named(rendered("job"), "NetworkPolicy")["spec"]["ingress"][1]["from"]
    wanted = [peer["podSelector"]["matchLabels"] for peer in peers]
    assert any(each.items() <= labels.items() for each in wanted) == is_admitted


def test_under_kueue_the_head_outlasts_the_save_that_preemption_causes():
    head, gpu, *_ = pod_specs(rendered("overlays/kueue"))
    (drain,) = gpu["containers"][0]["env"]
    _, stays = head["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert int(drain["value"]) <= int(stays) < head["terminationGracePeriodSeconds"]
    assert int(drain["value"]) < gpu["terminationGracePeriodSeconds"]
