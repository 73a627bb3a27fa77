# A placeholder for your existing manifests, which do not refer to sessiongate.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - shop.yaml

configMapGenerator:
  - name: shop
    literals:
      - index.php=<?php session_start(); echo 'Visit ', $_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
