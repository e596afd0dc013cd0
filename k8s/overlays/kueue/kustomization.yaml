# Waits in a Kueue queue until all the pods fit. Kueue rules out autoscaling.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../job
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata:
        name: headrace
        namespace: headrace
        labels:
          kueue.x-k8s.io/queue-name: training  # the name of your LocalQueue
      spec:
        suspend: true
