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

-- name: begin_recovery
UPDATE publisher SET recovering = true, halted = '`jobrelay recover` has begun, and has not finished'

-- name: displace_jobs
-- A job made since the restore, under the key or for the provider job of one that the ledger had lost.
-- Nothing of it was sent or published, because the ledger was halted. Its shadow goes with it.
WITH published AS (
    SELECT * FROM json_to_recordset(%(jobs)b::json)
    n(job_id text, tenant text, key_kind text, request_key text, provider text, provider_job_id text)
), usurpers AS (
    SELECT j.job_id FROM published n
    JOIN jobs j ON j.tenant = n.tenant AND j.key_kind = n.key_kind AND j.request_key = n.request_key
    WHERE j.job_id <> n.job_id
    UNION
    SELECT j.job_id FROM published n
    JOIN operations o ON o.provider = n.provider AND o.resource_id = n.provider_job_id
        AND o.kind = 'create' AND NOT o.borrowed
    JOIN jobs j ON j.job_id = o.job_id AND j.key_kind = 'adopted'
    WHERE j.job_id <> n.job_id AND n.key_kind <> 'correction'
), displaced AS (
    DELETE FROM jobs WHERE job_id IN (
        SELECT job_id FROM usurpers UNION SELECT s.job_id FROM usurpers u JOIN jobs s ON s.shadow_of = u.job_id)
    RETURNING job_id, tenant
)
INSERT INTO garbage (prefix, due_at) SELECT format('assets/%%s/%%s/', tenant, job_id), now() FROM displaced
ON CONFLICT DO NOTHING

-- name: undo_unpublished_ends
-- The restored ledger ended these jobs a second time. The end that subscribers saw is the one that stands.
WITH reopened AS (
    UPDATE jobs j SET finished_at = NULL, error = NULL, output = NULL, state = (
        SELECT state FROM timeline t WHERE t.job_id = j.job_id AND t.state IN ('creating', 'queued', 'running')
        ORDER BY id DESC LIMIT 1)
    FROM json_to_recordset(%(jobs)b::json) n(job_id text, finished_at timestamptz)
    WHERE j.job_id = n.job_id AND j.finished_at <> n.finished_at AND j.erased_at IS NULL
    RETURNING j.job_id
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

-- name: oldest_open_job
SELECT min(j.created_at) FROM tasks t JOIN jobs j ON j.job_id = t.job_id WHERE j.finished_at IS NULL

-- name: finish_recovery
WITH unsealed AS (UPDATE outbox SET batch = NULL WHERE batch IS NOT NULL)
UPDATE publisher
SET ledger_id = %(ledger_id)s, sealed = %(batch)s, sealed_hash = %(hash)s, retired = %(batch)s, retired_hash = %(hash)s,
    recovering = false, halted = NULL
