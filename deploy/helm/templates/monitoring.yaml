{{- $labels := include "jobrelay.labels" . | fromYaml }}
{{- $metadata := dict "name" (include "jobrelay.name" .) "labels" (merge dict $labels .Values.monitoring.labels) }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  podMetricsEndpoints:
    - port: http
      interval: 15s # One alert takes a rate over 45 seconds.
      {{- with .Values.monitoring.token }}
      authorization:
        credentials: {{ toJson . }}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
