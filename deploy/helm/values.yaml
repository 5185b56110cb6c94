# No image is published: build the Dockerfile, and push it to your own registry.
image:
  repository: jobrelay
  tag: "" # The chart's appVersion, if empty.
  pullPolicy: IfNotPresent

# The text of jobrelay.toml, as from `--set-file settings=jobrelay.toml`. It goes into a ConfigMap, so keep secrets out.
settings: ""

# One Deployment each. Every role must be in some group. A group can also replace any key of `pod`.
groups:
  api:
    roles: [api]
    replicas: 2
  receiver:
    roles: [receiver]
    replicas: 2
  worker:
    roles: [submitter, poller, processor, finalizer, publisher, notifier, sweeper]
    replicas: 2

# For every pod, the migration's too. What is named here must exist before the chart is installed.
pod:
  # Secrets whose keys become variables, such as JOBRELAY_DATABASE__URL. A change needs a restart.
  envSecrets: [jobrelay]
  # Secrets whose keys become files in /etc/jobrelay, for settings such as `api_key_file`. A change reaches running pods.
  fileSecrets: []
  serviceAccountName: ""
  imagePullSecrets: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  env: []
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

# With a host, an Ingress sends /webhooks to the receivers and all else to the API.
ingress:
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

# These need the Prometheus Operator. Turn `alerts` on in only one installation: the rules cover all.
monitoring:
  podMonitor: false
  alerts: false
  labels: {}
  # The `name` and `key` of the Secret with telemetry.metrics_token, if that is set.
  token: {}
