-- name: jobs_by_end
-- Each search here gives a page of what is old enough for some tenant: its place, its tenant, its age, and whether
-- it is ready. Nothing is ready in a halted ledger.
SELECT * FROM jobs
WHERE finished_at >= %(at)s AND (finished_at, job_id) > (%(at)s, %(name)s) AND finished_at < now() - %(age)s
  AND (SELECT halted IS NULL FROM publisher)

-- name: is_not_needed
-- A job stays while its correction may still copy its files.
(corrected_by IS NULL OR NOT EXISTS (SELECT FROM jobs c WHERE c.job_id = j.corrected_by AND c.finished_at IS NULL))

-- name: aged_jobs
SELECT finished_at, job_id, tenant, now() - finished_at, {is_not_needed}
FROM ({jobs_by_end} AND erased_at IS NULL ORDER BY finished_at, job_id LIMIT %(limit)s) j ORDER BY 1, 2

-- name: aged_files
SELECT finished_at, job_id, tenant, now() - finished_at,
       {is_not_needed} AND (SELECT true FROM assets a WHERE a.job_id = j.job_id LIMIT 1)
FROM ({jobs_by_end} AND erased_at IS NULL ORDER BY finished_at, job_id LIMIT %(limit)s) j ORDER BY 1, 2

-- name: is_reducible
-- It has no work left, and its events have left the ledger. A later try goes first, since an erasure that names this
-- job must still reach it.
(erased_at IS NOT NULL
 AND erased_at < coalesce((SELECT created_at FROM outbox ORDER BY id LIMIT 1), 'infinity')
 AND coalesce(
    (SELECT false FROM tasks t WHERE t.job_id = j.job_id LIMIT 1),
    (SELECT false FROM waiting_completions w WHERE w.job_id = j.job_id),
    (SELECT false FROM jobs later
     WHERE request_key IN ('retry:' || j.job_id, 'correction:' || j.job_id) AND retry_of = j.job_id LIMIT 1),
    true))

-- name: aged_tombstones
SELECT finished_at, job_id, tenant, now() - finished_at, {is_reducible}
FROM ({jobs_by_end} AND erased_at IS NOT NULL ORDER BY finished_at, job_id LIMIT %(limit)s) j ORDER BY 1, 2

-- name: aged_uploads
SELECT uploaded_at, asset_id, tenant, now() - uploaded_at, true FROM assets
WHERE job_id IS NULL AND uploaded_at >= %(at)s AND (uploaded_at, asset_id) > (%(at)s, %(name)s)
  AND uploaded_at < now() - %(age)s
ORDER BY 1, 2 LIMIT %(limit)s

-- name: aged_exports
SELECT at, tenant, tenant, now() - at, true FROM exports
WHERE (at, tenant) > (%(at)s, %(name)s) AND at < now() - %(age)s ORDER BY 1, 2 LIMIT %(limit)s

-- name: drop_assets
DELETE FROM assets WHERE job_id = ANY(%(job_ids)b::text[])

-- name: erase_aged_uploads
-- These are not listed as revocations: after a restore, retention erases them again.
WITH erased AS (DELETE FROM assets WHERE asset_id = ANY(%(asset_ids)s::text[]) RETURNING key)
{discard_erased_uploads}

-- name: drop_exports
DELETE FROM exports e USING unnest(%(times)s::timestamptz[], %(tenants)s::text[]) n(at, tenant)
WHERE (e.at, e.tenant) = (n.at, n.tenant)

-- name: drop_aged_events
WITH letters AS (DELETE FROM dead_letters WHERE created_at < now() - %(age)s)
DELETE FROM unmatched_events WHERE parked_at < now() - %(age)s
