# A scheduler, workers, and a Job that submits to them over TLS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, scheduler.yaml, workers.yaml]
components: [../../components/pod]
images:
  - {name: gpu-etl, newTag: cpu}
patches:
  - path: tls.yaml
    target: {kind: Job|Deployment}
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: gpu-etl}
      spec:
        template:
          spec:
            containers:
              - name: gpu-etl
                args: [submit, /mnt/workflow/workflow.yaml, "--scheduler=tls://gpu-etl-scheduler:8786", --timeout=600]
                resources:
                  requests: {cpu: "1", memory: 2Gi}
                  limits: {cpu: "1", memory: 2Gi}
