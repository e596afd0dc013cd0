# MLflow and its database, which outlive every job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - mlflow.yaml
  - postgres.yaml
  - network-policy.yaml
