# A client with access to the app's port could forge session headers, so only the proxy's ports are open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sessiongate
spec:
  # Replaced by the Deployment's selector.
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7080}]
    - ports: [{port: 7090}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
