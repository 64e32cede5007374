# The operator sets DASK_SCHEDULER_ADDRESS and DASK_WORKER_NAME, and copies the labels to every pod.
# It speaks plain TCP to the scheduler, so here the NetworkPolicy is the only guard.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: gpu-etl
  labels: {app.kubernetes.io/name: gpu-etl}
spec:
  job:
    spec:
      restartPolicy: Never  # the operator removes the cluster only once this pod has succeeded or failed
      serviceAccountName: gpu-etl
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - &container
          name: gpu-etl
          image: gpu-etl
          args: [submit, /mnt/workflow/workflow.yaml, --scheduler=$(DASK_SCHEDULER_ADDRESS), --timeout=600]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - secretRef: {name: gpu-etl-storage, optional: true}
          env:
            - {name: GPU_ETL_LOG_FORMAT, value: json}
            - {name: HOME, value: /mnt/spill}
            - {name: TMPDIR, value: /mnt/spill}
          resources:
            limits: {cpu: "1", memory: 4Gi}
          volumeMounts:
            - {name: workflow, mountPath: /mnt/workflow, readOnly: true}
            - {name: spill, mountPath: /mnt/spill}
      volumes: &volumes
        - name: workflow
          configMap: {name: gpu-etl-workflow}
        - name: spill
          emptyDir: {sizeLimit: 100Gi}
  cluster:
    spec:
      scheduler:
        spec:
          serviceAccountName: gpu-etl
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - <<: *container
              args: [cluster, --workers=0, --host=0.0.0.0, "--http-address=0.0.0.0:8787"]
              ports:
                - {name: tcp-comm, containerPort: 8786}
                - {name: http-dashboard, containerPort: 8787}
              readinessProbe: {httpGet: {path: /health, port: http-dashboard}, timeoutSeconds: 10, failureThreshold: 6}
              livenessProbe: &liveness
                httpGet: {path: /health, port: http-dashboard}
                initialDelaySeconds: 600
                timeoutSeconds: 30
                periodSeconds: 30
        service:
          selector: {dask.org/cluster-name: gpu-etl, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, port: 8786}
            - {name: http-dashboard, port: 8787}
      worker:
        replicas: 8
        spec:
          serviceAccountName: gpu-etl
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - <<: *container
              args:
                - cluster
                - --scheduler=$(DASK_SCHEDULER_ADDRESS)
                - --name=$(DASK_WORKER_NAME)
                - --http-address=0.0.0.0:8787
                - --timeout=600
              ports: [{name: http-dashboard, containerPort: 8787}]
              livenessProbe: *liveness
              resources:
                limits: {cpu: "8", memory: 32Gi}
