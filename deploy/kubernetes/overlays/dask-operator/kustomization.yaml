# The Dask operator starts a cluster for the job, and removes it afterwards.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, dask-job.yaml]
images:
  - {name: gpu-etl, newTag: cpu}
patches:
  - patch: |
      $patch: delete
      apiVersion: batch/v1
      kind: Job
      metadata: {name: gpu-etl}
  - target: {kind: NetworkPolicy}
    patch: |
      - op: add
        path: /spec/ingress/0/from/-
        value:  # the operator asks the scheduler about its workers
          namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: dask-operator}}
