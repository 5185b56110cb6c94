-- name: limit_stats_time
SELECT set_config('statement_timeout', %(ms)s, true)

-- name: open_job_stats
-- By state, not by task: a job that waits on a review has no task. Materialized, so that no plan
-- walks the index of all of a provider's jobs for the sake of its order.
WITH open AS MATERIALIZED (
    SELECT provider, state, job_id, created_at FROM jobs
    WHERE state IN ('creating', 'queued', 'running') AND coalesce(tenant = %(tenant)s::text, true)
)
SELECT provider, state, count(*), min(job_id), extract(epoch FROM now() - min(created_at))::float8
FROM open GROUP BY provider, state

-- name: nearest_expiries
-- Where the provider names no time, the task's `expires_at` only sets the order of copies.
SELECT account.name, first.job_id, extract(epoch FROM first.expires_at - now())::float8
FROM unnest(%(providers)b::text[]) account (name), LATERAL (
    SELECT t.job_id, t.expires_at FROM tasks t
    WHERE t.provider = account.name AND t.expires_at IS NOT NULL AND (
        SELECT latch->>'expires_at' IS NOT NULL AND coalesce(tenant = %(tenant)s::text, true)
        FROM jobs j WHERE j.job_id = t.job_id)
    ORDER BY t.expires_at LIMIT 1
) first

-- name: task_lags
SELECT account.name, wanted.kind, extract(epoch FROM now() - first.due_at)::float8
FROM unnest(%(providers)b::text[]) account (name), unnest(%(kinds)b::text[]) wanted (kind), LATERAL (
    SELECT t.due_at FROM tasks t
    WHERE t.provider = account.name AND t.kind = wanted.kind AND t.due_at <= now()
      AND (SELECT coalesce(tenant = %(tenant)s::text, true) FROM jobs j WHERE j.job_id = t.job_id)
    ORDER BY t.due_at LIMIT 1
) first

-- name: account_stats
SELECT provider, 'paused by ' || paused_by, hold_reason FROM rate_limits
WHERE calls = 'create' AND (paused_by IS NOT NULL OR {reason_while_held} IS NOT NULL)

-- name: last_webhooks
-- The row comparison keeps the plan on (provider, job_id): the primary key has the same order, and for
-- an idle account would be read to its end.
SELECT account.name, (
    SELECT max((SELECT max(at) FROM timeline t WHERE t.job_id = newest.job_id AND source = 'webhook'))
    FROM (
        SELECT job_id FROM jobs WHERE provider >= account.name AND (provider, job_id) < (account.name, '~')
        ORDER BY provider DESC, job_id DESC LIMIT 500
    ) newest
) FROM unnest(%(providers)b::text[]) account (name)

-- name: review_stats
SELECT count(*), coalesce(extract(epoch FROM now() - min(opened_at))::float8, 0)
FROM reviews WHERE resolution IS NULL AND coalesce(tenant = %(tenant)s::text, true)

-- name: why_halted
coalesce(halted, CASE WHEN checked_on IS DISTINCT FROM {this_server}
                 THEN 'no publisher has checked the ledger against Kafka on this server' END)

-- name: backlog_stats
-- The counts stop at 10,000, so that a flood of strangers' events cannot make them slow.
SELECT coalesce((SELECT extract(epoch FROM now() - created_at)::float8 FROM outbox ORDER BY id LIMIT 1), 0),
       (SELECT count(*) FROM (SELECT FROM dead_letters LIMIT 10000) letters),
       (SELECT count(*) FROM (
           SELECT FROM unmatched_events u WHERE {is_still_unmatched}
           LIMIT 10000) events),
       (SELECT {why_halted} FROM publisher),
       (SELECT count(*) FROM ({orphans} LIMIT 10000) lost),
       coalesce((SELECT extract(epoch FROM now() - min(created_at))::float8 FROM forwards), 0)

-- name: state_entries
SELECT job_id, at, kind, state, source, '' FROM timeline
WHERE job_id = ANY(%(job_ids)b::text[]) AND kind = 'state' ORDER BY job_id, id
