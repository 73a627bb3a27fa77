apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - app

components:
  - ../sidecar
  # Omit this component for an app that reads the session headers itself.
  - ../php-adapter

configMapGenerator:
  - name: sessiongate
    files: [sessiongate.toml]
    options:
      # With a stable name, a change is reloaded and no pod restarts.
      disableNameSuffixHash: true

# Set the image that you built and pushed: kustomize edit set image sessiongate=REPOSITORY:TAG
