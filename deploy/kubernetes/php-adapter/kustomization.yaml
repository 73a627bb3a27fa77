# Copies the PHP adapter from sessiongate's image and configures PHP to load it. The app's image is unchanged.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: sessiongate-php
    files: [sessiongate.ini]

patches:
  - path: deployment.yaml
    target:
      kind: Deployment
