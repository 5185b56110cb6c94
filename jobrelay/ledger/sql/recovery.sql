-- name: record_gap
INSERT INTO log_gaps (partition, first_offset, last_offset) VALUES (%(partition)s, %(first)s, %(last)s)
ON CONFLICT DO NOTHING RETURNING true

-- name: poll_every_job
UPDATE tasks SET due_at = least(due_at, now()) WHERE (job_id, kind) IN (
    SELECT job_id, kind FROM tasks WHERE kind = 'poll' AND lease_id IS NULL FOR NO KEY UPDATE SKIP LOCKED)

-- name: job_standings
-- Enough to tell which replayed events could change anything, at a fraction of the cost of whole jobs.
SELECT job_id, tenant, provider_job_id, provider_status, latch ->> 'state', erased_at IS NOT NULL
FROM jobs WHERE job_id = ANY(%(job_ids)b::text[])
UNION ALL
SELECT job_id, tenant, NULL, NULL, NULL, true FROM ({reduced_among}) reduced

-- name: begin_recovery
-- From here on the ledger is open only to the writer that has this name.
UPDATE publisher SET recovering = true, halted = %(reason)s, checked_on = {this_server} || %(writer)s

-- name: drop_batches
DELETE FROM outbox WHERE batch <= %(batch)s RETURNING events

-- name: displace_jobs
-- A job made since a restore, under the key or for the provider job of one that the ledger had lost. Only a release
-- that did not check its server makes one. Its caller knows its id, so it stays, and gives up only its claim.
WITH published AS (
    SELECT * FROM json_to_recordset(%(jobs)b::json)
    n(job_id text, tenant text, key_kind text, request_key text, provider text, provider_job_id text)
), lent AS (
    UPDATE operations o SET borrowed = true FROM published n, jobs j
    WHERE o.provider = n.provider AND o.resource_id = n.provider_job_id AND o.kind = 'create' AND NOT o.borrowed
      AND j.job_id = o.job_id AND j.key_kind = 'adopted' AND j.job_id <> n.job_id AND n.key_kind NOT IN ('correction', 'retry')
)
UPDATE jobs j SET request_key = j.request_key || ' ' || j.job_id FROM published n
WHERE j.tenant = n.tenant AND j.key_kind = n.key_kind AND j.request_key = n.request_key AND j.job_id <> n.job_id
RETURNING j.job_id, n.job_id

-- name: unpublished_ends
-- The restored ledger ended these jobs a second time. The end that subscribers saw is the one that stands.
SELECT j.job_id FROM json_to_recordset(%(jobs)b::json) n(job_id text, finished_at timestamptz)
JOIN jobs j ON j.job_id = n.job_id AND j.finished_at <> n.finished_at AND j.erased_at IS NULL

-- name: undo_ends
WITH reopened AS (
    UPDATE jobs j SET finished_at = NULL, error = NULL, output = NULL, state = (
        SELECT state FROM timeline t WHERE t.job_id = j.job_id AND t.state IN ('creating', 'queued', 'running')
        ORDER BY id DESC LIMIT 1)
    WHERE job_id = ANY(%(job_ids)b::text[]) RETURNING j.job_id
), files AS (DELETE FROM assets WHERE job_id IN (SELECT job_id FROM reopened))
DELETE FROM timeline WHERE job_id IN (SELECT job_id FROM reopened) AND state IN ('completed', 'failed', 'canceled')

-- name: insert_recovered_jobs
INSERT INTO jobs ({jobs_columns}) SELECT {jobs_columns} FROM json_populate_recordset(NULL::jobs, %(jobs)b::json)
ON CONFLICT (job_id) DO NOTHING RETURNING job_id

-- name: outbox_rows
SELECT id, events FROM outbox WHERE id > %(after)s ORDER BY id LIMIT %(limit)s

-- name: rewrite_outbox_row
UPDATE outbox SET events = %(events)s WHERE id = %(id)s

-- name: unsent_jobs
-- A retry that fetches an earlier result first is unsent too.
SELECT job_id FROM tasks t WHERE kind IN ('after', 'submit') OR kind IN ('poll', 'copy') AND EXISTS (
    SELECT FROM jobs j JOIN operations o USING (job_id, attempt)
    WHERE j.job_id = t.job_id AND j.key_kind = 'retry' AND o.borrowed)
LIMIT %(limit)s

-- name: unsettled_jobs
SELECT job_id FROM tasks WHERE kind = 'lookup' AND job_id > %(after)s ORDER BY job_id LIMIT %(limit)s

-- name: finish_recovery
-- A job that reached neither this ledger nor the log was made after the newest one that did, or just before.
-- An open job may have had a copy that this ledger does not know of, so it is marked to be swept at its end.
WITH unsealed AS (UPDATE outbox SET batch = NULL WHERE batch IS NOT NULL),
begun AS (UPDATE jobs SET copied = '{}' WHERE state IN ('creating', 'queued', 'running') AND copied IS NULL)
UPDATE publisher
SET ledger_id = %(ledger_id)s, sealed = %(batch)s, sealed_hash = %(hash)s, retired = %(batch)s, retired_hash = %(hash)s,
    recovering = false, halted = NULL, checked_on = {this_server}, lineage = {this_lineage}, recovered_at = now(),
    log_offsets = CASE WHEN ledger_id = %(ledger_id)s AND %(batch)s >= retired AND %(batch)s > 0 THEN log_offsets END,
    orphans_since = least(orphans_since, greatest(
        now() - interval '1 day', (SELECT created_at FROM jobs ORDER BY job_id DESC LIMIT 1)))
WHERE checked_on = {this_server} || %(writer)s RETURNING true

-- name: begin_generation
UPDATE publisher SET generation = %(generation)s, log_offsets = NULL

-- name: orphans_since
SELECT orphans_since, recovered_at FROM publisher
WHERE orphans_since IS NOT NULL AND recovered_at < now() - make_interval(secs => %(seconds)s) AND {ledger_is_open}

-- name: orphans_searched
UPDATE publisher SET orphans_since = NULL WHERE recovered_at = %(recovered_at)s

-- name: recent_models
SELECT DISTINCT model FROM (
    SELECT model FROM jobs WHERE provider = %(provider)s ORDER BY provider DESC, job_id DESC LIMIT 10000) recent

-- name: orphans
SELECT DISTINCT provider, provider_job_id FROM unmatched_events u WHERE origin = 'orphan' AND {is_still_unmatched}
