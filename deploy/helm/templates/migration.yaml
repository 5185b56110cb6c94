{{- $name := printf "%s-migrate" (include "jobrelay.name" .) }}
{{- $pod := .Values.pod }}
# A hook runs before the release's own ConfigMap is made or changed, so it brings a copy of the new settings.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "jobrelay.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  jobrelay.toml: {{ toJson .Values.settings }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "jobrelay.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A job that fails is kept, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{ include "jobrelay.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "migrate") | mergeOverwrite (deepCopy $pod.labels) | toJson }}
      annotations: {{ toJson $pod.annotations }}
    spec:
      restartPolicy: Never
      {{- include "jobrelay.pod" (dict "pod" $pod "settings" $name) | nindent 6 }}
      containers:
        - args: [migrate]
          {{- include "jobrelay.container" (dict "pod" $pod "root" .) | nindent 10 }}
