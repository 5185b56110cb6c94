-- name: shadows_of
SELECT job_id FROM jobs WHERE shadow_of = ANY(%(job_ids)b::text[])

-- name: spend_shadow_budget
INSERT INTO shadow_budgets AS b VALUES (%(route)s, (now() AT TIME ZONE 'UTC')::date, 1)
ON CONFLICT (route) DO UPDATE SET day = excluded.day, used = CASE WHEN b.day < excluded.day THEN 1 ELSE b.used + 1 END
WHERE b.day < excluded.day OR b.day = excluded.day AND b.used < %(jobs_max)s
RETURNING true

-- name: held_with_fallback
-- Not while halted: a restored ledger may have forgotten a send, which only this account can find.
SELECT t.job_id, h.hold_reason FROM (
    SELECT hold_reason, NULL AS quota FROM rate_limits
    WHERE provider = %(provider)s AND calls = 'create' AND hold_reason IS NOT NULL
    UNION ALL
    SELECT hold_reason, quota FROM quota_holds WHERE provider = %(provider)s AND held_until > now()
) h JOIN tasks t ON t.provider = %(provider)s AND t.kind = 'submit' JOIN jobs j ON j.job_id = t.job_id
WHERE (h.quota IS NULL OR h.quota = j.quota)
  AND j.attempt = 1 AND json_array_length(j.targets) > 1 AND (SELECT halted IS NULL FROM publisher)
LIMIT %(limit)s

-- name: route_outcomes
SELECT j.job_id, j.shadow_of, j.provider, j.model, j.state, j.created_at, f.*,
       extract(epoch FROM j.finished_at - j.created_at)::float8 AS seconds
FROM jobs j, LATERAL (
    SELECT count(*) AS files, coalesce(sum(size), 0) AS bytes,
           coalesce(array_agg(DISTINCT content_type ORDER BY content_type), ARRAY[]::text[]) AS types
    FROM assets a WHERE a.job_id = j.job_id AND a.position IS NOT NULL) f
WHERE j.route = %(route)s AND j.job_id >= %(first_id)s AND j.state <> 'canceled' AND j.erased_at IS NULL
  AND (%(tenant)s::text IS NULL OR j.tenant = %(tenant)s)

-- name: arm_figures
-- Of the rows named `x`.
json_build_object(
    'provider', min(x.provider), 'model', min(x.model), 'jobs', count(x.seconds),
    'failure_rate', coalesce(avg((x.state = 'failed')::int) FILTER (WHERE x.seconds IS NOT NULL), 0),
    'open_jobs', count(*) FILTER (WHERE x.seconds IS NULL),
    'hung_jobs', count(*) FILTER (WHERE x.seconds IS NULL AND x.created_at < (TABLE hung)),
    'seconds_p50', percentile_cont(0.5) WITHIN GROUP (ORDER BY x.seconds) FILTER (WHERE x.state = 'completed'),
    'seconds_p95', percentile_cont(0.95) WITHIN GROUP (ORDER BY x.seconds) FILTER (WHERE x.state = 'completed'),
    'seconds_p99', percentile_cont(0.99) WITHIN GROUP (ORDER BY x.seconds) FILTER (WHERE x.state = 'completed'),
    'files_per_job', avg(x.files) FILTER (WHERE x.state = 'completed'),
    'bytes_per_job', percentile_cont(0.5) WITHIN GROUP (ORDER BY x.bytes) FILTER (WHERE x.state = 'completed'),
    'file_types', ARRAY(SELECT DISTINCT unnest(string_to_array(
        string_agg(DISTINCT array_to_string(x.types, ' '), ' ') FILTER (WHERE x.state = 'completed' AND x.files > 0),
        ' ')) ORDER BY 1))

-- name: compare_route
WITH outcomes AS MATERIALIZED ({route_outcomes}),
hung AS MATERIALIZED (SELECT now() - {patience} FROM outcomes),
pairs AS MATERIALIZED (
    SELECT o.job_id AS original, s.job_id AS shadow, o.state = s.state AS states_agree,
           CASE WHEN o.state = 'completed' AND s.state = 'completed' THEN o.files = s.files END AS counts_agree,
           CASE WHEN o.state = 'completed' AND s.state = 'completed' THEN o.types = s.types END AS types_agree,
           json_build_array(o.provider, o.model, s.provider, s.model)::text AS arms
    FROM outcomes o JOIN outcomes s ON s.shadow_of = o.job_id WHERE o.seconds IS NOT NULL AND s.seconds IS NOT NULL
)
SELECT json_build_object(
    'arms', ARRAY(
        SELECT {arm_figures} FROM outcomes x WHERE shadow_of IS NULL
        GROUP BY provider, model ORDER BY count(seconds) DESC, provider, model),
    'shadow_arms', ARRAY(
        SELECT {arm_figures} FROM outcomes x WHERE shadow_of IS NOT NULL
        GROUP BY provider, model ORDER BY count(seconds) DESC, provider, model),
    'hung_before', (TABLE hung),
    'shadows', ARRAY(
        SELECT json_build_object(
            'original', (SELECT {arm_figures} FROM pairs JOIN outcomes x ON x.job_id = original WHERE arms = p.arms),
            'shadow', (SELECT {arm_figures} FROM pairs JOIN outcomes x ON x.job_id = shadow WHERE arms = p.arms),
            'states_agree', avg(states_agree::int),
            'file_counts_agree', avg(counts_agree::int),
            'file_types_agree', avg(types_agree::int))
        FROM pairs p
        GROUP BY arms ORDER BY count(*) DESC, arms)
)::text
