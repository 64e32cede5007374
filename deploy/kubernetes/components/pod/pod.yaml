# For every Job and Deployment. It meets the restricted pod security profile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-etl}
    spec:
      serviceAccountName: gpu-etl
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gpu-etl
          image: gpu-etl
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - secretRef: {name: gpu-etl-storage, optional: true}
          env:
            - {name: GPU_ETL_LOG_FORMAT, value: json}
            - {name: HOME, value: /mnt/spill}  # compiled kernels are cached there
            - {name: TMPDIR, value: /mnt/spill}
          volumeMounts:
            - {name: spill, mountPath: /mnt/spill}
      volumes:
        - name: spill
          emptyDir: {sizeLimit: 100Gi}
