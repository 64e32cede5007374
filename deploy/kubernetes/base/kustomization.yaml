# What every overlay needs. Pod settings come from ../components/pod, and credentials from a Secret that you create.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
  - network-policy.yaml
  - job.yaml
configMapGenerator:
  - name: gpu-etl-workflow
    files: [workflow.yaml]
    options: {disableNameSuffixHash: true}
