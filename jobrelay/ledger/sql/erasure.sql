-- name: jobs_of_same_request
-- These jobs, what they repeat, and the retries, corrections and shadows of each, at any depth and past tombstones.
-- A shadow does not lead to its original, which is the application's own job.
WITH RECURSIVE family AS (
    SELECT job_id, retry_of FROM jobs WHERE job_id = ANY(%(job_ids)b::text[])
    UNION
    SELECT kin.job_id, kin.retry_of FROM family f, LATERAL (
        SELECT job_id, retry_of FROM jobs WHERE job_id = f.retry_of
        UNION ALL
        SELECT job_id, retry_of FROM jobs
        WHERE request_key IN ('retry:' || f.job_id, 'correction:' || f.job_id) AND retry_of = f.job_id
        UNION ALL
        SELECT job_id, retry_of FROM jobs WHERE shadow_of = f.job_id
    ) kin
)
SELECT job_id FROM family

-- name: jobs_to_erase
SELECT job_id FROM jobs
WHERE tenant = %(tenant)s AND erased_at IS NULL AND (%(source_id)s::text IS NULL OR source_id = %(source_id)s)
  AND (%(user)s::text IS NULL OR "user" = %(user)s)
LIMIT %(limit)s
