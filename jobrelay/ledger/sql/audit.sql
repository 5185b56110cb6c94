-- name: audit_settled_before
-- A job's finish time is its transaction's start, so every job that finished before this is committed.
-- PgBouncer may add each client's address to the name.
SELECT least(now(), min(xact_start)) FROM pg_stat_activity
WHERE datname = current_database() AND split_part(application_name, ' - ', 1) = split_part(current_setting('application_name'), ' - ', 1)

-- name: audit_gaps
SELECT partition, first_offset, last_offset, noticed_at FROM log_gaps
WHERE %(since)s::timestamptz IS NULL OR noticed_at >= %(since)s ORDER BY noticed_at

-- name: audit_dead_letters
SELECT count(*) FROM dead_letters

-- name: audit_uploads
SELECT row_to_json(a)::text FROM assets a
WHERE job_id IS NULL AND asset_id > %(after)s AND (%(since)s::timestamptz IS NULL OR uploaded_at >= %(since)s)
ORDER BY asset_id LIMIT %(limit)s

-- name: audit_objects
-- A key is assets/tenant/owner/name, where the owner is a job or an upload. One statement, so that an
-- object which passes from one of these conditions to another is seen in one of them.
SELECT n.key, CASE
    WHEN EXISTS (SELECT FROM assets a WHERE a.job_id = n.owner AND a.key = n.key)
      OR EXISTS (SELECT FROM assets a WHERE a.asset_id = n.owner AND a.key = n.key) THEN 'named'
    WHEN EXISTS (SELECT FROM tasks t WHERE t.job_id = n.owner AND t.kind IN ('copy', 'sweep'))
      OR EXISTS (SELECT FROM garbage g WHERE g.prefix = regexp_replace(n.key, '[^/]*$', '')) THEN 'in_hand'
    ELSE 'stray' END
FROM (SELECT key, split_part(key, '/', 3) COLLATE "C" AS owner FROM unnest(%(keys)b::text[]) key) n

-- name: audit_totals
SELECT tenant, sum(counted), sum(billed) FROM (
    SELECT tenant, cost AS counted, 0 AS billed FROM usage_totals WHERE is_month AND NOT is_per_user
    UNION ALL
    SELECT tenant, cost, 0 FROM usage_changes
    UNION ALL
    SELECT tenant, 0, billed FROM reduced_totals
    UNION ALL
    SELECT tenant, 0, (bill ->> 'amount')::numeric FROM jobs, json_array_elements(billing -> 'bills') bill
    WHERE finished_at IS NOT NULL
) sums GROUP BY tenant HAVING sum(counted) <> coalesce(sum(billed), 0)
