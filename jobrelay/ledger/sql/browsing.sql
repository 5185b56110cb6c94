-- Each of these stops at a limit or reads only open work, since a ledger may hold millions of jobs.

-- name: browsed_jobs
-- Lists, counts and retries share this, so that they agree. It is planned for its values each time, so the filters
-- that are null fold away.
SELECT job_id, CASE WHEN %(ended_since)s::timestamptz IS NOT NULL THEN finished_at END AS ended FROM jobs j
WHERE erased_at IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(state)s::text IS NULL OR state = %(state)s)
  AND (%(shadows)s::boolean IS NULL OR %(shadows)s AND shadow_of IS NOT NULL OR NOT %(shadows)s AND shadow_of IS NULL)
  AND (%(provider)s::text IS NULL OR provider = %(provider)s)
  AND (%(model)s::text IS NULL OR model = %(model)s AND (NOT %(is_end)s OR finished_at IS NOT NULL))
  AND (%(route)s::text IS NULL OR route = %(route)s)
  AND (%(user)s::text IS NULL OR "user" = %(user)s)
  AND (%(group)s::text IS NULL OR "group" = %(group)s)
  AND (%(first_id)s::text IS NULL OR job_id >= %(first_id)s)
  AND (%(until)s::timestamptz IS NULL OR job_id < %(end_id)s AND created_at < %(until)s)
  AND (%(ended_since)s::timestamptz IS NULL OR finished_at >= %(ended_since)s)
  AND (%(ended_until)s::timestamptz IS NULL OR finished_at < %(ended_until)s)
  AND (NOT %(erring)s OR NOT %(is_end)s AND EXISTS (SELECT FROM ({task_errors}) t WHERE t.job_id = j.job_id))

-- name: newest_first
-- A span of ends is read in the order of the ends, because in the order of ids nothing would bound the search.
ORDER BY ended DESC, job_id DESC

-- name: list_browsed_jobs
{browsed_jobs} AND CASE
    WHEN %(cursor)s::text IS NULL THEN true
    WHEN %(ended_since)s::timestamptz IS NULL THEN job_id < %(cursor)s
    ELSE (finished_at, job_id) < ((SELECT finished_at FROM jobs WHERE job_id = %(cursor)s), %(cursor)s) END
{newest_first} LIMIT %(limit)s

-- name: count_browsed_jobs
SELECT count(*) FROM ({browsed_jobs} {newest_first} LIMIT %(limit)s) counted

-- name: nth_browsed_job
SELECT created_at FROM jobs JOIN ({browsed_jobs} {newest_first} OFFSET %(count)s LIMIT 1) nth USING (job_id)

-- name: retryable_jobs
{browsed_jobs}
  AND (%(job_ids)s::text[] IS NULL OR job_id = ANY(%(job_ids)s))
  AND (%(are_retries)s::boolean IS NULL OR (key_kind = 'retry') = %(are_retries)s)
  AND state IN ('failed', 'canceled') AND shadow_of IS NULL AND corrected_by IS NULL
  AND EXISTS (SELECT FROM job_inputs i WHERE i.job_id = j.job_id)
  AND NOT EXISTS (
      SELECT FROM jobs r WHERE r.request_key = 'retry:' || j.job_id AND r.tenant = j.tenant AND r.key_kind = 'retry')
{newest_first} LIMIT %(limit)s

-- name: successor_jobs
SELECT key_kind, job_id FROM jobs
WHERE request_key IN ('retry:' || %(job_id)s, 'correction:' || %(job_id)s, 'shadow:' || %(job_id)s)
  AND %(job_id)s IN (retry_of, shadow_of)

-- name: input_start
SELECT left(input, %(chars)s) FROM job_inputs WHERE job_id = %(job_id)s

-- name: count_open_reviews
SELECT count(*) FROM (
    SELECT FROM reviews WHERE resolution IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s) LIMIT %(limit)s
) counted

-- name: newest_dead_letters
SELECT id, created_at, job_id, problem, substring(record FOR %(bytes)s) FROM dead_letters
WHERE %(before)s::bigint IS NULL OR id < %(before)s ORDER BY id DESC LIMIT %(limit)s

-- name: recent_groups
-- An open group is only a name on its jobs, so groups are found among the newest jobs and the open ones.
WITH members AS (
    (SELECT tenant, "group", job_id FROM jobs WHERE %(tenant)s::text IS NULL OR tenant = %(tenant)s
     ORDER BY job_id DESC LIMIT %(jobs_read)s)
    UNION ALL
    SELECT tenant, "group", job_id FROM jobs
    WHERE "group" IS NOT NULL AND finished_at IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
), newest AS (
    SELECT tenant, "group" AS name, max(job_id) AS newest_id FROM members WHERE "group" IS NOT NULL GROUP BY 1, 2
    HAVING %(cursor)s::text IS NULL OR max(job_id) < %(cursor)s ORDER BY 3 DESC LIMIT %(limit)s
)
SELECT n.*, g.closed_at, g.ended_at, figures.*
FROM newest n LEFT JOIN groups g ON g.key = n.tenant || '/' || n.name, LATERAL (
    SELECT count(*), count(*) FILTER (WHERE finished_at IS NULL), count(*) FILTER (WHERE state = 'completed'),
           count(*) FILTER (WHERE state = 'failed'), CASE WHEN count(*) < %(count_max)s THEN ({cost_of_group}) END,
           max(created_at)
    FROM (
        SELECT * FROM jobs WHERE "group" = n.name AND tenant = n.tenant AND erased_at IS NULL
        ORDER BY job_id DESC LIMIT %(count_max)s) counted
) figures ORDER BY newest_id DESC

-- name: cost_of_group
-- Of the row named `n`. Erased and reduced jobs leave the counts, but what they cost stays spent.
SELECT sum(cost) FROM (
    SELECT (billing ->> 'cost')::numeric AS cost FROM jobs WHERE "group" = n.name AND tenant = n.tenant
    UNION ALL
    SELECT cost FROM reduced_totals WHERE "group" = n.name AND tenant = n.tenant AND priced > 0
) costs

-- name: budgets_of_users
SELECT tenant, "user", amount, period
FROM budgets JOIN unnest(%(tenants)s::text[], %(users)s::text[]) wanted (tenant, "user") USING (tenant, "user")

-- name: ends_in_span
SELECT *, date_part('epoch', finished_at - created_at) AS seconds FROM jobs
WHERE finished_at >= %(since)s AND finished_at < %(until)s AND erased_at IS NULL
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)

-- name: nth_newest_end
SELECT finished_at FROM ({ends_in_span}) ended ORDER BY finished_at DESC OFFSET %(count)s LIMIT 1

-- name: ends_by_step
-- The row without a step is the whole span's.
SELECT step,
       count(*) FILTER (WHERE state = 'completed'),
       count(*) FILTER (WHERE state = 'failed'),
       count(*) FILTER (WHERE state = 'canceled'),
       percentile_cont(0.5) WITHIN GROUP (ORDER BY seconds) FILTER (WHERE state = 'completed'),
       percentile_cont(0.95) WITHIN GROUP (ORDER BY seconds) FILTER (WHERE state = 'completed')
FROM (
    SELECT state, seconds, floor(date_part('epoch', finished_at - %(since)s) / %(step_seconds)s)::integer AS step
    FROM ({ends_in_span}) ended WHERE shadow_of IS NULL
) stepped GROUP BY ROLLUP (step)

-- name: task_errors
-- A parked job's note and a failing callback say nothing about a provider.
SELECT job_id, last_error FROM tasks
WHERE last_error IS NOT NULL AND kind IN ('submit', 'lookup', 'poll', 'cancel', 'copy')

-- name: patience
-- How long a job may stay open before it counts as hung, judged by the rows' `state` and `seconds`.
make_interval(secs => greatest(60, coalesce(
    2 * percentile_cont(0.99) WITHIN GROUP (ORDER BY seconds) FILTER (WHERE state = 'completed'), 900)))

-- name: model_health
WITH open AS MATERIALIZED (
    SELECT job_id, provider, model, state, created_at, shadow_of FROM jobs
    WHERE state IN ('creating', 'queued', 'running') AND coalesce(tenant = %(tenant)s::text, true)
), ended AS (
    SELECT job_id, provider, model, state, seconds,
           row_number() OVER (PARTITION BY provider, model ORDER BY finished_at DESC) AS place
    FROM ({ends_in_span}) spanned WHERE state <> 'canceled'
), ends AS (
    SELECT provider, model, %(until)s - {patience} AS hung_before,
           count(*) FILTER (WHERE state = 'completed') AS completed, count(*) FILTER (WHERE state = 'failed') AS failed,
           count(*) FILTER (WHERE state <> 'open' AND place <= %(latest)s) AS latest,
           count(*) FILTER (WHERE state = 'failed' AND place <= %(latest)s) AS latest_failed,
           (array_agg(job_id ORDER BY place) FILTER (WHERE state = 'failed'))[1] AS failed_id
    FROM (TABLE ended UNION ALL SELECT DISTINCT NULL, provider, model, 'open', NULL::float8, NULL::bigint FROM open) seen
    GROUP BY provider, model
), waits AS (
    SELECT provider, model, count(*) AS open, count(shadow_of) AS open_shadows, count(t.job_id) AS erring,
           count(*) FILTER (WHERE created_at < hung_before) AS hung, max(t.job_id) AS erring_id
    FROM open o JOIN ends USING (provider, model)
    LEFT JOIN (SELECT DISTINCT job_id FROM ({task_errors}) errors) t ON t.job_id = o.job_id
    GROUP BY provider, model
)
SELECT json_strip_nulls(coalesce(json_agg(health), '[]'))::text FROM (
    SELECT *,
           (SELECT json_build_object('job_id', job_id, 'message', error ->> 'message', 'at', finished_at)
            FROM jobs WHERE job_id = failed_id) AS last_failure,
           (SELECT json_build_object('job_id', job_id, 'message', last_error)
            FROM ({task_errors}) errors WHERE job_id = erring_id LIMIT 1) AS last_error
    FROM ends LEFT JOIN waits USING (provider, model)
) health
