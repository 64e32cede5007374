apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-etl-workers
spec:
  replicas: 8
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-etl, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: gpu-etl
          # Threads and memory follow the container's limits.
          args: [cluster, "--scheduler=tls://gpu-etl-scheduler:8786", "--http-address=0.0.0.0:8787", --timeout=600]
          ports:
            - {name: http, containerPort: 8787}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 130}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 30, periodSeconds: 30}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {cpu: "8", memory: 32Gi}
