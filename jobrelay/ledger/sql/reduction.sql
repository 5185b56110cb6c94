-- name: reduce_jobs
-- The rows of other tables go with the job's.
WITH gone AS (
    DELETE FROM jobs j WHERE job_id = ANY(%(job_ids)b::text[]) AND {is_reducible} RETURNING *
), claimed AS (
    SELECT job_id, o.provider, resource_id FROM gone JOIN operations o USING (job_id)
    WHERE kind = 'create' AND resource_id IS NOT NULL AND NOT borrowed
    UNION ALL
    SELECT job_id, '', unnest(resources) FROM gone
), kept AS (
    INSERT INTO reduced_jobs (key_digest, provider_digest, source_version, finished_at, job_id, tenant)
    SELECT CASE WHEN key_kind = 'source' THEN source_digest(tenant, source_id, action)
                ELSE key_digest(tenant, key_kind, request_key) END,
           provider_digest(c.provider, resource_id), CASE WHEN key_kind = 'source' THEN source_version END,
           finished_at, job_id, tenant
    FROM gone LEFT JOIN claimed c USING (job_id) ORDER BY job_id
), unparked AS (
    DELETE FROM unmatched_events u USING claimed c WHERE u.provider = c.provider AND u.provider_job_id = c.resource_id
), summed AS (
    INSERT INTO reduced_totals AS t (tenant, "group", state, jobs, priced, cost, currency, is_stated, billed)
    SELECT tenant, coalesce("group", ''), state, {figures_of_jobs},
           coalesce(sum((SELECT sum((bill ->> 'amount')::numeric) FROM json_array_elements(billing -> 'bills') bill)), 0)
    FROM gone GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (tenant, "group", state) DO UPDATE
    SET jobs = t.jobs + excluded.jobs, priced = t.priced + excluded.priced, cost = t.cost + excluded.cost,
        billed = t.billed + excluded.billed, currency = least(t.currency, excluded.currency),
        is_stated = least(t.is_stated, excluded.is_stated)
)
-- A release that does not know this table would pay again for these keys. From now on it refuses the ledger.
INSERT INTO migrations (number, name) SELECT 17, '0017_reduced_jobs.sql' FROM gone LIMIT 1 ON CONFLICT DO NOTHING

-- name: reduced_among
SELECT job_id, tenant FROM reduced_jobs WHERE job_id = ANY(%(job_ids)b::text[])

-- name: holder_of_key
-- Of the row named `n`.
reduced_holder(n.tenant, n.key_kind, n.request_key, n.source_id, n.action, n.source_version)

-- name: take_back_jobs
DELETE FROM jobs WHERE job_id = ANY(%(job_ids)b::text[])
