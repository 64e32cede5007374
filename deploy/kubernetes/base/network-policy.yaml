# Whoever reaches a Dask port can run code there, so only gpu-etl's pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpu-etl
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpu-etl}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gpu-etl}
