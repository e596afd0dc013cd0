"""Finds the programs that these tests need, and renders the manifests."""

import functools
import os
import shutil
import subprocess

import yaml

from tests.services import ROOT

FOLDERS = sorted(
    str(file.parent.relative_to(ROOT / "k8s"))
    for file in ROOT.glob("k8s/**/kustomization.yaml")
    if file.parent.name != "services"
)


def tool(name):
    found = shutil.which(
        name, path=f"{ROOT}/.tools/k8s/bin:{ROOT}/.tools/minio/bin:{os.environ['PATH']}"
    )
    assert found, f"{name} is not installed; `make test-k8s` installs it where micromamba exists"
    return found


@functools.cache
def rendered(folder):
    text = subprocess.check_output([tool("kustomize"), "build", ROOT / "k8s" / folder])
    return list(yaml.safe_load_all(text))


def named(documents, kind, name="headrace"):
    (found,) = (d for d in documents if (d["kind"], d["metadata"]["name"]) == (kind, name))
    return found


def ray_cluster(documents):
    (found,) = (d for d in documents if d["kind"] in ("RayJob", "RayCluster"))
    return found["spec"].get("rayClusterSpec", found["spec"])


def pod_specs(documents):
    cluster = ray_cluster(documents)
    templates = [
        group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    ]
    for document in documents:
        spec = document.get("spec", {})
        if template := spec.get("template") or spec.get("submitterPodTemplate"):
            claims = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])]
            volumes = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
            volumes += template["spec"].get("volumes", [])
            templates.append({"spec": {**template["spec"], "volumes": volumes}})
    return [template["spec"] for template in templates]
