# The same cluster, with a GPU for each worker. Every pod has the GPU image, so that their versions of Dask agree.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cluster]
images:
  - {name: gpu-etl, newTag: gpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: gpu-etl-workers}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: gpu-etl
                env: [{name: GPU_ETL_ENGINE, value: gpu}]
                resources:
                  limits: {nvidia.com/gpu: 1}
