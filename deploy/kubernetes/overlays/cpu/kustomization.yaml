# One pod, on its cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/pod]
images:
  - {name: gpu-etl, newTag: cpu}
