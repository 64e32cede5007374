apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: gpu-etl
          env:
            - {name: GPU_ETL_TLS_CA_FILE, value: /mnt/tls/ca.crt}
            - {name: GPU_ETL_TLS_CERT, value: /mnt/tls/tls.crt}
            - {name: GPU_ETL_TLS_KEY, value: /mnt/tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /mnt/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: gpu-etl-tls}
