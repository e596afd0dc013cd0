# GPU pods on spot nodes: the run goes on with as few as one pod, and saves when one is evicted.
# Add your provider's node selector and toleration to the GPU group. Keep the head off spot nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../job
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: >-
          python /opt/headrace/jobs/pretrain.py /etc/headrace/recipe.yaml
          "cluster.workers=[4,8]" cluster.max_failures=10 cluster.wait_seconds=21600
          checkpoint.minutes=5
      # The job starts once a cluster has all its replicas, so the autoscaler adds the rest.
      - {op: add, path: /spec/rayClusterSpec/enableInTreeAutoscaling, value: true}
      - op: add
        path: /spec/rayClusterSpec/autoscalerOptions
        value:
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
      # On SIGTERM Ray marks the node as draining, and the workers have this long to save.
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/terminationGracePeriodSeconds
        value: 120
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/env
        value:
          - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
