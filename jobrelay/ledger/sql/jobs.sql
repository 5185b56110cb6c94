-- name: lock_jobs
-- In one order, so that two batches never deadlock. Loading is a second statement, because a
-- statement that waited for a lock would still see the other tables as they were before it.
SELECT count(*) FROM (SELECT FROM jobs WHERE job_id = ANY(%(job_ids)b::text[]) ORDER BY job_id FOR NO KEY UPDATE) locked

-- name: load_jobs
SELECT convert_to(array_to_json(ARRAY(
    SELECT record FROM (
        SELECT j AS row,
               ARRAY(SELECT o FROM operations o WHERE o.job_id = j.job_id ORDER BY o.kind, o.attempt) AS operations,
               ARRAY(SELECT t FROM tasks t WHERE t.job_id = j.job_id) AS tasks,
               ARRAY(SELECT r FROM reviews r WHERE r.job_id = j.job_id) AS reviews,
               CASE WHEN j.finished_at IS NULL THEN '{}'
                    ELSE ARRAY(SELECT a FROM assets a WHERE a.job_id = j.job_id ORDER BY a.position) END AS assets
        FROM jobs j WHERE j.job_id = ANY(%(job_ids)b::text[])
    ) record
))::text, 'UTF8')

-- name: load_inputs
-- In the order given, until they pass a size. Asking for a length reads no input.
SELECT job_id, input FROM (
    SELECT job_id, input, sum(octet_length(input)) OVER (ORDER BY place) - octet_length(input) AS bytes_before
    FROM unnest(%(job_ids)b::text[]) WITH ORDINALITY n(job_id, place) LEFT JOIN job_inputs USING (job_id)
) sized WHERE coalesce(bytes_before, 0) < %(bytes_max)s

-- name: write_jobs
-- A batch sends those of the `write_` statements that it has rows for, together with its commit.
UPDATE jobs j SET {jobs_updates}
FROM json_populate_recordset(NULL::jobs, %(rows)b::json) excluded WHERE j.job_id = excluded.job_id

-- name: write_progress
UPDATE jobs j SET {progress_updates}
FROM json_populate_recordset(NULL::jobs, %(rows)b::json) excluded WHERE j.job_id = excluded.job_id

-- name: write_inputs
INSERT INTO job_inputs (job_id, input)
SELECT job_id, input FROM json_populate_recordset(NULL::job_inputs, %(rows)b::json)

-- name: write_operations
INSERT INTO operations ({operations_columns})
SELECT {operations_columns} FROM json_populate_recordset(NULL::operations, %(rows)b::json)
ON CONFLICT (job_id, kind, attempt) DO UPDATE SET {operations_updates}

-- name: write_tasks
INSERT INTO tasks ({tasks_columns})
SELECT {tasks_columns} FROM json_populate_recordset(NULL::tasks, %(rows)b::json)
ON CONFLICT (job_id, kind) DO UPDATE SET {tasks_updates}

-- name: write_finished_tasks
DELETE FROM tasks t USING json_to_recordset(%(rows)b::json) n(job_id text, kind text)
WHERE t.job_id = n.job_id AND t.kind = n.kind

-- name: write_reviews
INSERT INTO reviews ({reviews_columns})
SELECT {reviews_columns} FROM json_populate_recordset(NULL::reviews, %(rows)b::json)
ON CONFLICT (review_id) DO UPDATE SET {reviews_updates}

-- name: write_assets
INSERT INTO assets ({assets_columns})
SELECT {assets_columns} FROM json_populate_recordset(NULL::assets, %(rows)b::json)

-- name: write_timeline
INSERT INTO timeline (job_id, at, kind, state, source, detail)
SELECT job_id, at, kind, state, source, detail FROM json_populate_recordset(NULL::timeline, %(rows)b::json)

-- name: write_outbox
INSERT INTO outbox (events) SELECT unnest(%(rows)b::bytea[])

-- name: insert_jobs
-- A key that another transaction is inserting makes this wait, then skip. Key order prevents deadlocks.
-- A halted ledger takes no job: it may have forgotten that a key was already paid for.
INSERT INTO jobs AS n ({jobs_columns})
SELECT {jobs_columns} FROM json_populate_recordset(NULL::jobs, %(jobs)b::json)
WHERE (SELECT halted IS NULL FROM publisher) ORDER BY tenant, key_kind, request_key
ON CONFLICT ON CONSTRAINT one_job_per_key DO NOTHING
RETURNING job_id, {holder_of_key} IS NULL

-- name: jobs_by_key
WITH keys AS MATERIALIZED (
    SELECT n.tenant, n.key_kind, n.request_key, coalesce(j.job_id, {holder_of_key}) AS job_id
    FROM json_to_recordset(%(jobs)b::json)
        n(tenant text, key_kind text, request_key text, source_id text, action text, source_version bigint)
    LEFT JOIN jobs j ON j.tenant = n.tenant AND j.key_kind = n.key_kind AND j.request_key = n.request_key
)
SELECT * FROM keys WHERE job_id IS NOT NULL

-- name: lock_sources
-- Two versions submitted at once must see each other, or both would stay current.
SELECT pg_advisory_xact_lock(lock) FROM (
    SELECT DISTINCT hashtextextended(tenant || ' ' || source_id, 0) AS lock
    FROM json_to_recordset(%(jobs)b::json) n(tenant text, source_id text) ORDER BY 1
) locks

-- name: newly_superseded
SELECT job_id, highest FROM (
    SELECT j.job_id, j.source_version,
           greatest(max(j.source_version) OVER (PARTITION BY j.tenant, j.source_id, j.action), (
               SELECT max(r.source_version) FROM reduced_jobs r
               WHERE r.key_digest = source_digest(j.tenant, j.source_id, j.action) AND r.source_version IS NOT NULL
           )) AS highest
    FROM (SELECT DISTINCT * FROM json_to_recordset(%(jobs)b::json) n(tenant text, source_id text, action text)) n
    JOIN jobs j ON j.tenant = n.tenant AND j.source_id = n.source_id AND j.action = n.action AND NOT j.superseded
) versions WHERE source_version < highest

-- name: jobs_by_provider_id
SELECT o.provider, o.resource_id, o.job_id
FROM unnest(%(providers)b::text[], %(provider_job_ids)b::text[]) n(provider, resource_id)
JOIN operations o ON o.provider = n.provider AND o.resource_id = n.resource_id AND o.kind = 'create' AND NOT o.borrowed
UNION ALL
SELECT n.provider, n.resource_id, r.job_id
FROM unnest(%(providers)b::text[], %(provider_job_ids)b::text[]) n(provider, resource_id)
JOIN reduced_jobs r ON r.provider_digest = provider_digest(n.provider, n.resource_id)

-- name: erase_contents
-- What `decide` does not load. A dead letter that names no job is found by the provider's id in its bytes.
WITH inputs AS (DELETE FROM job_inputs WHERE job_id = ANY(%(job_ids)b::text[])),
live AS (DELETE FROM live_outputs WHERE job_id = ANY(%(job_ids)b::text[])),
files AS (DELETE FROM assets WHERE job_id = ANY(%(job_ids)b::text[])),
reviewed AS (DELETE FROM reviews WHERE job_id = ANY(%(job_ids)b::text[])),
provider_jobs AS (
    SELECT provider, resource_id FROM operations
    WHERE job_id = ANY(%(job_ids)b::text[]) AND kind = 'create' AND resource_id IS NOT NULL
), parked AS (
    DELETE FROM unmatched_events u USING provider_jobs p
    WHERE u.provider = p.provider AND u.provider_job_id = p.resource_id
), unforwarded AS (
    DELETE FROM forwards f USING provider_jobs p WHERE f.provider = p.provider AND f.subject = p.resource_id
), letters AS (DELETE FROM dead_letters WHERE job_id = ANY(%(job_ids)b::text[])),
unnamed_letters AS (
    DELETE FROM dead_letters d USING provider_jobs p
    WHERE d.job_id IS NULL AND position(convert_to(p.resource_id, 'UTF8') IN d.record) > 0
)
UPDATE timeline SET detail = '' WHERE job_id = ANY(%(job_ids)b::text[])
