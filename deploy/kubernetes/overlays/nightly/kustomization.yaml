# Each night: check yesterday's logs against the workflow of the day before, add their new ids, and write them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
patches:
  - path: cronjob.yaml
    target: {kind: Job}
    options: {allowKindChange: true}
configMapGenerator:
  - name: gpu-etl-workflow
    behavior: replace
    files: [workflow.yaml]
    options: {disableNameSuffixHash: true}
