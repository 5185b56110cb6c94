{{- include "jobrelay.checkRoles" . }}
{{- $release := include "jobrelay.name" . }}
{{- range $name, $group := .Values.groups }}
{{- $pod := deepCopy $.Values.pod }}
{{- range $key, $value := $group }}{{ $_ := set $pod $key $value }}{{ end }}
{{- $selector := include "jobrelay.labels" $ | fromYaml | merge (dict "app.kubernetes.io/component" $name) }}
{{- $labels := mergeOverwrite (deepCopy $pod.labels) $selector }}
{{- range $group.roles }}{{ $_ := set $labels (printf "jobrelay/%s" .) "true" }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $release }}-{{ $name }}
  labels: {{ toJson $selector }}
spec:
  replicas: {{ $group.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations: {{ merge (dict "jobrelay/settings" (include "jobrelay.restartChecksum" $)) $pod.annotations | toJson }}
    spec:
      {{- include "jobrelay.pod" (dict "pod" $pod "settings" $release) | nindent 6 }}
      # A process takes up to 20 seconds to finish what it holds, after the pause below.
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      containers:
        - args: [serve, --roles, {{ join "," $group.roles | quote }}]
          {{- include "jobrelay.container" (dict "pod" $pod "root" $) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 7 # The process gives a silent server five.
          lifecycle:
            # Requests still come for a moment after a pod has left its Service.
            preStop:
              sleep: {seconds: 5}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $release }}-{{ $name }}
  labels: {{ toJson $selector }}
spec:
  maxUnavailable: 1
  # An outage of a server makes every pod unready, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
