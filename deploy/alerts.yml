# Prometheus alert rules. docs/troubleshooting.md has the runbooks.
# Every process reports the same gauges, so a rule takes their max or min, never their sum.
# `job` is the scrape job, which keeps one installation apart from another.
groups:
  - name: jobrelay
    rules:
      # After a failover the ledger is halted for seconds, and recovers by itself.
      - alert: JobrelayHalted
        expr: max by (job) (jobrelay_halted) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Nothing is sent or published, because the ledger and Kafka do not fit. See `jobrelay recover`.

      - alert: JobrelayFileNearExpiry
        expr: min by (job, provider) (jobrelay_nearest_file_expiry_seconds) < 1200
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.provider }} may remove a file within 20 minutes that is not yet copied.
            Check the finalizer, the store and the reviews.

      - alert: JobrelayConsumerLag
        expr: max by (job) (jobrelay_consumer_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            A provider event has waited {{ $value | humanizeDuration }} for the processor.
            Check that one runs and reaches PostgreSQL.

      - alert: JobrelayOutboxOld
        expr: max by (job) (jobrelay_outbox_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            An event has waited {{ $value | humanizeDuration }} for the publisher.
            Check that one runs and reaches Kafka.

      # The publisher ends a hanging transaction of its own within seconds, if it knows that it was committed.
      - alert: JobrelayTransactionHanging
        expr: max by (job, topic, partition, offset) (jobrelay_hanging_transaction_age_seconds) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            A transaction blocks subscribers. Run `kafka-transactions.sh --bootstrap-server BROKER abort
            --topic {{ $labels.topic }} --partition {{ $labels.partition }} --start-offset {{ $labels.offset }}`.

      - alert: JobrelayCompletionsWaiting
        expr: max by (job, topic) (jobrelay_waiting_completions_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Completions have waited {{ $value | humanizeDuration }} for {{ $labels.topic }}. See `jobrelay doctor`.

      - alert: JobrelayServerDown
        expr: max by (job, server) (jobrelay_server_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No process can read figures from {{ $labels.server }}, so the alerts on them are blind.
            See /readyz and the log.

      - alert: JobrelayStoreDown
        expr: max by (job) (jobrelay_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No process reaches the store, so no file is copied or served, and providers may remove theirs.
            See `jobrelay doctor`.

      - alert: JobrelayJobsLost
        expr: max by (job) (jobrelay_lost_jobs) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Paid provider jobs that a failover lost: {{ $value }}. See `jobrelay audit`."

      - alert: JobrelayNotScraped
        expr: absent(jobrelay_server_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            No process with a database answers /metrics, so every other alert is blind.
            Check the targets and metrics_token.

      # Raise this above your longest normal job, such as a training.
      - alert: JobrelayOldOpenJob
        expr: max by (job, provider) (jobrelay_oldest_open_job_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A job of {{ $labels.provider }} has been open for {{ $value | humanizeDuration }}.
            See `jobrelay jobs show`.

      # Creates also wait for rate limits and paused accounts, which is no fault.
      - alert: JobrelayTasksOverdue
        expr: max by (job, provider, kind) (jobrelay_task_lag_seconds{kind!="submit"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A {{ $labels.kind }} task of {{ $labels.provider }} is {{ $value | humanizeDuration }} overdue.
            Add workers, or for polls check reads_per_second.

      - alert: JobrelayReviewsWaiting
        expr: max by (job) (jobrelay_open_reviews) > 0 and max by (job) (jobrelay_oldest_review_age_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "Open reviews: {{ $value }}. See `jobrelay review list`."

      # The circuit breaker holds a failing account. An account that is only throttled still accepts some creates.
      - alert: JobrelayProviderDown
        expr: >-
          max by (job, provider) (jobrelay_account_stopped{status="held"}) == 1
          and max by (job, provider) (jobrelay_open_jobs{state="creating"}) > 0
          unless on (job, provider)
            sum by (job, provider) (rate(jobrelay_tasks_total{kind="submit", outcome="create_accepted"}[45s])) > 0
        labels: {severity: critical}
        for: 15s
        annotations:
          summary: "{{ $labels.provider }} accepts no creates, and jobs wait. See `jobrelay providers list`."

      - alert: JobrelayAccountStopped
        expr: max by (job, provider, status) (jobrelay_account_stopped) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.provider }} is {{ $labels.status }}, so its jobs are not sent. See `jobrelay providers list`."

      - alert: JobrelayBudgetNearlyUsed
        expr: >-
          max by (job, scope, name) (jobrelay_budget_used) / max by (job, scope, name) (jobrelay_budget_amount) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.scope }} {{ $labels.name }} has used {{ $value | humanizePercentage }} of its budget.
            See `jobrelay usage`.

      - alert: JobrelaySettingsRefused
        expr: max by (job) (jobrelay_settings_refused) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The changed settings are refused, so old ones are in use and a restart may fail. The log says why.

      - alert: JobrelayRestartNeeded
        expr: max by (job) (jobrelay_settings_needing_restart) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Changed settings that wait for a restart: {{ $value }}. The log names them."

      - alert: JobrelayDeadLetters
        expr: max by (job) (jobrelay_dead_letters) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters: {{ $value }}. See `jobrelay dead-letters list`."

      - alert: JobrelayForwardsWaiting
        expr: max by (job) (jobrelay_forward_age_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: >-
            A webhook has waited {{ $value | humanizeDuration }} for forward_url. It is given up after a day.
            The log says why.
