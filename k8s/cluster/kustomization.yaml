# A standing cluster to submit jobs to. It has the groups of the RayJob, and no job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources:
  - ../job
  - raycluster.yaml
replacements:
  - source: {kind: RayJob, fieldPath: spec.rayClusterSpec}
    targets:
      - select: {kind: RayCluster}
        fieldPaths: [spec]
patches:
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
