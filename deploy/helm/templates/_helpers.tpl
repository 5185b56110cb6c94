{{- define "jobrelay.name" -}}
{{- contains "jobrelay" .Release.Name | ternary .Release.Name (printf "%s-jobrelay" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "jobrelay.labels" -}}
app.kubernetes.io/name: jobrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* What the servers' pods and the migration's share. It takes `pod` and the name of a ConfigMap as `settings`. */}}
{{- define "jobrelay.pod" -}}
{{- with .pod.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
automountServiceAccountToken: false
# Kubernetes would otherwise set variables that start with JOBRELAY_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .pod.imagePullSecrets }}
nodeSelector: {{ toJson .pod.nodeSelector }}
tolerations: {{ toJson .pod.tolerations }}
volumes:
  - name: settings
    projected:
      sources:
        - configMap: {name: {{ .settings }}}
        {{- range .pod.fileSecrets }}
        - secret: {name: {{ quote . }}}
        {{- end }}
  - name: tmp
    emptyDir: {}
  {{- range .pod.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* The same for their containers. It takes `pod` and `root`. */}}
{{- define "jobrelay.container" -}}
{{- $image := .root.Values.image -}}
name: jobrelay
image: "{{ $image.repository }}:{{ $image.tag | default .root.Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson .pod.resources }}
envFrom:
  {{- range .pod.envSecrets }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
env:
  - {name: JOBRELAY_CONFIG, value: /etc/jobrelay/jobrelay.toml}
  - {name: JOBRELAY_SERVER__PORT, value: "8700"}
  {{- range .pod.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  # The whole folder is mounted, because Kubernetes never updates a file that is mounted by subPath.
  - {name: settings, mountPath: /etc/jobrelay, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- range .pod.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* A checksum of the settings that a running process does not take up, so that only those replace the pods. */}}
{{- define "jobrelay.restartChecksum" -}}
{{- $settings := fromToml .Values.settings -}}
{{- with $settings.Error }}{{ fail (printf "settings is not valid TOML: %s" .) }}{{ end -}}
{{- omit $settings "providers" "routes" "tenants" "facade" "callbacks" "log_level" | toJson | sha256sum -}}
{{- end -}}

{{- define "jobrelay.checkRoles" -}}
{{- $roles := list "api" "receiver" "submitter" "poller" "processor" "finalizer" "publisher" "notifier" "sweeper" -}}
{{- $left := $roles -}}
{{- range $name, $group := .Values.groups -}}
  {{- range $group.roles -}}
    {{- if not (has . $roles) -}}
      {{- fail (printf "groups.%s: there is no role %v. The roles are: %s." $name . (join ", " $roles)) -}}
    {{- end -}}
    {{- $left = without $left . -}}
  {{- end -}}
{{- end -}}
{{- with $left }}{{ fail (printf "No group runs these roles: %s." (join ", " .)) }}{{ end -}}
{{- end -}}
