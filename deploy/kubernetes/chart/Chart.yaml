apiVersion: v2
name: sessiongate
description: A reverse proxy that manages sessions, as a gateway in front of your Services
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
