{{- $release := include "jobrelay.name" . }}
{{- range list "api" "receiver" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $release }}-{{ . }}
  labels: {{- include "jobrelay.labels" $ | nindent 4 }}
spec:
  selector:
    {{- include "jobrelay.labels" $ | nindent 4 }}
    jobrelay/{{ . }}: "true"
  ports:
    - {name: http, port: 8700, targetPort: http}
{{- end }}
{{- with .Values.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $release }}
  labels: {{- include "jobrelay.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /webhooks
            pathType: Prefix
            backend:
              service: {name: {{ $release }}-receiver, port: {name: http}}
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $release }}-api, port: {name: http}}
{{- end }}
{{- end }}
