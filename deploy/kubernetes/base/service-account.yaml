# It has no rights in Kubernetes. Bind a cloud identity to it, if you use one in place of the Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-etl
automountServiceAccountToken: false
