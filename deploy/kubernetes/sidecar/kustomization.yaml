# Puts sessiongate in front of an app. The kustomization that lists this component has one
# Deployment, with a container named "app", and its Service. See ../example.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - disruption-budget.yaml
  - network-policy.yaml

patches:
  - path: deployment.yaml
    target:
      kind: Deployment
  - target:
      kind: Service
    patch: |
      - op: add
        path: /spec/ports/0/targetPort
        value: 7080

replacements:
  - source:
      kind: Deployment
      fieldPath: spec.selector
    targets:
      - select: {kind: PodDisruptionBudget, name: sessiongate}
        fieldPaths: [spec.selector]
      - select: {kind: NetworkPolicy, name: sessiongate}
        fieldPaths: [spec.podSelector]
