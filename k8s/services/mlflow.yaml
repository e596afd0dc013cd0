apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set MLFLOW_PORT to a URL
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: headrace
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
            - --artifacts-destination=$(MLFLOW_ARTIFACTS_DESTINATION)
            # Any other name gets a 403. The last two are for kubectl port-forward.
            - --allowed-hosts=mlflow:5000,mlflow.$(NAMESPACE).svc.cluster.local:5000,localhost:*,127.0.0.1:*
          envFrom:
            - configMapRef: {name: headrace-settings}
            - secretRef: {name: headrace-credentials}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: headrace-postgres, key: password}}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_MODEL_CATALOG_URI, value: ""}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports:
    - {name: http, port: 5000}
