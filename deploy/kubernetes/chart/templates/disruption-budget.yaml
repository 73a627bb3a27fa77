{{- if gt (int .Values.replicas) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "sessiongate.name" . }}
  labels: {{- include "sessiongate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "sessiongate.selector" . | nindent 6 }}
{{- end }}
