# A trial on any cluster: no GPU, no bucket of your own, and no download.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources:
  - ../../job
  - minio.yaml
configMapGenerator:
  - name: headrace-settings
    behavior: merge
    literals:
      - AWS_ENDPOINT_URL=http://minio:9000
      - MLFLOW_ARTIFACTS_DESTINATION=s3://headrace/mlflow
  - name: headrace-recipe
    behavior: replace
    files: [recipe.yaml]
generatorOptions:
  disableNameSuffixHash: true
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/rayStartParams/num-cpus, value: "3"}
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "1", memory: 6Gi}
          limits: {cpu: "3", memory: 6Gi}
      - op: replace
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
        value:
          requests: {cpu: 500m, memory: 5Gi}
          limits: {cpu: "2", memory: 5Gi}
