apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "jobrelay.name" . }}
  labels: {{- include "jobrelay.labels" . | nindent 4 }}
data:
  jobrelay.toml: {{ toJson .Values.settings }}
