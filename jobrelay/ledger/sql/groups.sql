-- name: group_locks
SELECT DISTINCT hashtextextended('jobrelay group ' || key, 0) AS lock FROM unnest(%(keys)b::text[]) key ORDER BY 1

-- name: share_groups
-- Creates share this lock, and a close takes it alone. So every job of a closed group was committed before the close.
SELECT pg_advisory_xact_lock_shared(lock) FROM ({group_locks}) locks

-- name: lock_groups
SELECT pg_advisory_xact_lock(lock) FROM ({group_locks}) locks

-- name: closed_groups
SELECT key FROM groups WHERE key = ANY(%(keys)b::text[])

-- name: group_row
SELECT closed_at, ended_at, callback_url, callback_outcome FROM groups WHERE key = %(key)s

-- name: figures_of_jobs
count(*) AS jobs, count(billing ->> 'cost') AS priced, coalesce(sum((billing ->> 'cost')::numeric), 0) AS cost,
min(billing ->> 'currency') AS currency, bool_and(strpos(billing::text, '"basis":"provider"') > 0) AS is_stated

-- name: group_figures
SELECT state, sum(jobs)::bigint, sum(priced)::bigint, sum(cost), min(currency), bool_and(is_stated) FROM (
    SELECT state, {figures_of_jobs} FROM jobs WHERE "group" = %(name)s AND tenant = %(tenant)s GROUP BY state
    UNION ALL
    SELECT state, jobs, priced, cost, currency, is_stated FROM reduced_totals WHERE "group" = %(name)s AND tenant = %(tenant)s
) parts GROUP BY state

-- name: group_members
-- Its reduced jobs stand as one erased member, under the group's own key.
SELECT job_id, request_key, retry_of, CASE WHEN erased_at IS NULL THEN state END
FROM jobs WHERE "group" = %(name)s AND tenant = %(tenant)s
UNION ALL
SELECT DISTINCT tenant || '/' || "group", '', NULL, NULL FROM reduced_totals WHERE "group" = %(name)s AND tenant = %(tenant)s
ORDER BY job_id

-- name: group_users
SELECT DISTINCT "user" FROM jobs WHERE "group" = %(name)s AND tenant = %(tenant)s

-- name: lock_finished_groups
SELECT tenant, name, closed_at FROM groups g
WHERE ended_at IS NULL AND NOT EXISTS (
    SELECT FROM jobs j WHERE j."group" = g.name AND j.tenant = g.tenant AND j.finished_at IS NULL)
LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED

-- name: write_groups
-- A group only moves forward, so neither the order of its transitions nor a repeat matters.
INSERT INTO groups AS g (key, tenant, name, closed_at, ended_at, event, callback_url, callback_due_at)
SELECT DISTINCT ON (key) key, tenant, name, closed_at, ended_at, event, url, CASE WHEN url IS NOT NULL THEN ended_at END
FROM json_populate_recordset(NULL::groups, %(groups)b::json) n,
LATERAL (SELECT %(urls)b::jsonb ->> n.key) callback(url) ORDER BY key, ended_at
ON CONFLICT (key) DO UPDATE
SET ended_at = excluded.ended_at, event = excluded.event, callback_url = coalesce(g.callback_url, excluded.callback_url),
    callback_due_at = CASE WHEN coalesce(g.callback_url, excluded.callback_url) IS NOT NULL THEN excluded.ended_at END
WHERE g.ended_at IS NULL

-- name: claim_group_callbacks
-- Putting the due time off is the lease, and the count of tries is its token.
UPDATE groups SET callback_due_at = now() + make_interval(secs => %(seconds)s), callback_tries = callback_tries + 1
WHERE key IN (
    SELECT key FROM groups WHERE callback_due_at <= now() AND tenant <> ALL(%(busy_tenants)s::text[])
    ORDER BY callback_due_at LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED)
RETURNING key, tenant, callback_url, event, callback_tries

-- name: record_group_callback
-- The URL may hold a token, so it is kept only while it is needed.
UPDATE groups
SET callback_due_at = now() + make_interval(secs => %(seconds)s), callback_outcome = %(outcome)s,
    callback_url = CASE WHEN %(seconds)s::float8 IS NOT NULL THEN callback_url END
WHERE key = %(key)s AND callback_tries = %(tries)s

-- name: groups_to_republish
SELECT key, coalesce(republished, 0) FROM groups
WHERE ended_at >= %(since)s AND ended_at < coalesce(%(until)s::timestamptz, 'infinity') AND event IS NOT NULL
  AND coalesce(tenant = %(tenant)s::text, true)
ORDER BY ended_at

-- name: claim_group_events
UPDATE groups g SET republished = seen.count + 1 FROM unnest(%(keys)b::text[], %(counts)b::integer[]) seen (key, count)
WHERE g.key = seen.key AND coalesce(republished, 0) = seen.count AND event IS NOT NULL
RETURNING tenant, name, closed_at, ended_at, event
