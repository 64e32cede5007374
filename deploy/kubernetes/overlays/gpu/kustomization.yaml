# One pod, with a worker for each of its GPUs. Without a usable one it fails, and does not fall back.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
images:
  - {name: gpu-etl, newTag: gpu}
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: gpu-etl}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: gpu-etl
                args: [submit, /mnt/workflow/workflow.yaml, --engine=gpu]
                resources:
                  limits: {nvidia.com/gpu: 1}
