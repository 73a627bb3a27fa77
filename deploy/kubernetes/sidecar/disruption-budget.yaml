apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sessiongate
spec:
  maxUnavailable: 1
  # Replaced by the Deployment's selector.
  selector: {}
