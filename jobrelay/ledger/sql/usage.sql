-- name: usage_figures
jobs, failed, canceled, shadows, unpriced, seconds, cost, shadow_cost, late_cost, held, account_held, seconds_max

-- name: add_usage_changes
INSERT INTO usage_changes SELECT * FROM json_populate_recordset(NULL::usage_changes, %(changes)b::json)

-- name: lock_usage_totals
SELECT pg_advisory_xact_lock(hashtextextended('jobrelay usage', 0))

-- name: fold_usage
-- The export's time is taken under the lock, so a reader that has passed a time can never miss a row before it.
WITH taken AS (
    DELETE FROM usage_changes WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage_changes LIMIT %(limit)s)) RETURNING *
), exported AS (
    INSERT INTO exports
    SELECT (SELECT greatest(clock_timestamp(), max(at) + interval '1 microsecond') FROM exports), tenant,
           array_agg(DISTINCT job_id)
    FROM taken, unnest(job_ids) job_id GROUP BY tenant
), summed AS (
    INSERT INTO usage_totals AS t (is_per_user, is_month, day, tenant, "user", provider, model, route, {usage_figures})
    SELECT is_per_user, is_month, CASE WHEN is_month THEN date_trunc('month', day::timestamp)::date ELSE day END,
           tenant, CASE WHEN is_per_user THEN "user" ELSE '' END, provider, model, route,
           sum(jobs), sum(failed), sum(canceled), sum(shadows), sum(unpriced), sum(seconds), sum(cost),
           sum(shadow_cost), sum(late_cost), sum(held), sum(account_held), max(seconds_max)
    FROM taken, unnest(ARRAY[false, true]) is_per_user, unnest(ARRAY[false, true]) is_month
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
    ON CONFLICT ON CONSTRAINT one_total DO UPDATE
    SET jobs = t.jobs + excluded.jobs, failed = t.failed + excluded.failed, canceled = t.canceled + excluded.canceled,
        shadows = t.shadows + excluded.shadows, unpriced = t.unpriced + excluded.unpriced,
        seconds = t.seconds + excluded.seconds, cost = t.cost + excluded.cost,
        shadow_cost = t.shadow_cost + excluded.shadow_cost, late_cost = t.late_cost + excluded.late_cost,
        held = t.held + excluded.held, account_held = t.account_held + excluded.account_held,
        seconds_max = greatest(t.seconds_max, excluded.seconds_max)
)
SELECT count(*) FROM taken

-- name: usage_report
-- Planned for its values each time, so the dimensions and filters that are not wanted fold away.
WITH parts AS (
    SELECT day, tenant, "user", provider, model, route, {usage_figures} FROM usage_totals
    WHERE is_per_user = %(is_per_user)s AND is_month AND day >= %(first_month)s AND day < %(end_month)s
    UNION ALL
    SELECT day, tenant, "user", provider, model, route, {usage_figures} FROM usage_totals
    WHERE is_per_user = %(is_per_user)s AND NOT is_month AND day >= %(since)s AND day < %(first_month)s
    UNION ALL
    SELECT day, tenant, "user", provider, model, route, {usage_figures} FROM usage_totals
    WHERE is_per_user = %(is_per_user)s AND NOT is_month AND day >= %(end_month)s AND day < %(until)s
    UNION ALL
    SELECT day, tenant, "user", provider, model, route, {usage_figures} FROM usage_changes
    WHERE day >= %(since)s AND day < %(until)s
)
SELECT coalesce(json_strip_nulls(json_agg(summed)), '[]')::text FROM (
    SELECT CASE WHEN %(by_day)s THEN day END AS day, CASE WHEN %(by_tenant)s THEN tenant END AS tenant,
           CASE WHEN %(by_user)s THEN "user" END AS "user", CASE WHEN %(by_account)s THEN provider END AS account,
           CASE WHEN %(by_model)s THEN model END AS model, CASE WHEN %(by_route)s THEN route END AS route,
           sum(jobs) AS jobs, sum(failed) AS failed, sum(canceled) AS canceled, sum(shadows) AS shadows,
           sum(unpriced) AS unpriced,
           CASE WHEN sum(unpriced) < sum(jobs) + sum(shadows) OR sum(cost) > 0 THEN trim_scale(sum(cost))::text END AS cost,
           trim_scale(sum(shadow_cost))::text AS shadow_cost, trim_scale(sum(late_cost))::text AS late_cost,
           round(sum(seconds) * 1000 / nullif(sum(jobs), 0)::float8) / 1000 AS seconds_mean,
           CASE WHEN sum(jobs) > 0 THEN round(max(seconds_max) * 1000) / 1000 END AS seconds_max
    FROM parts
    WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(user)s::text IS NULL OR "user" = %(user)s)
    GROUP BY 1, 2, 3, 4, 5, 6 HAVING sum(jobs) + sum(shadows) > 0 ORDER BY 1, 2, 3, 4, 5, 6
) summed

-- name: exported_jobs
SELECT at, job_id FROM (
    SELECT at, job_ids FROM exports
    WHERE at >= %(at)s AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s) ORDER BY at
) batches, unnest(job_ids) job_id
WHERE (at, job_id) > (%(at)s, %(job_id)s) ORDER BY at, job_id LIMIT %(limit)s
