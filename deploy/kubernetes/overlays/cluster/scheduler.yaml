apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-etl-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-etl, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
    spec:
      containers:
        - name: gpu-etl
          args: [cluster, --workers=0, --host=0.0.0.0, "--http-address=0.0.0.0:8787"]
          ports:
            - {name: http, containerPort: 8787}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 130}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 30, periodSeconds: 30}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gpu-etl-scheduler
spec:
  selector: {app.kubernetes.io/name: gpu-etl, app.kubernetes.io/component: scheduler}
  ports:
    - {name: dask, port: 8786}
