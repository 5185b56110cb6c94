-- Each of these stops at a limit, since a ledger may hold millions of jobs. A span of time is a span of ids.

-- name: browsed_jobs
SELECT job_id FROM jobs j
WHERE shadow_of IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(provider)s::text IS NULL OR provider = %(provider)s)
  AND (%(route)s::text IS NULL OR route = %(route)s)
  AND (%(first_id)s::text IS NULL OR job_id >= %(first_id)s)
  AND (%(end_id)s::text IS NULL OR job_id < %(end_id)s)

-- name: count_browsed_jobs
SELECT count(*) FROM ({browsed_jobs} AND state = %(state)s ORDER BY job_id DESC LIMIT %(limit)s) counted

-- name: nth_browsed_job
SELECT created_at FROM jobs WHERE job_id = ({browsed_jobs} ORDER BY job_id DESC OFFSET %(count)s LIMIT 1)

-- name: retryable_jobs
{browsed_jobs}
  AND (%(job_ids)s::text[] IS NULL OR job_id = ANY(%(job_ids)s))
  AND state IN ('failed', 'canceled') AND (%(state)s::text IS NULL OR state = %(state)s)
  AND erased_at IS NULL AND corrected_by IS NULL
  AND EXISTS (SELECT FROM job_inputs i WHERE i.job_id = j.job_id)
  AND NOT EXISTS (
      SELECT FROM jobs r WHERE r.request_key = 'retry:' || j.job_id AND r.tenant = j.tenant AND r.key_kind = 'retry')
ORDER BY job_id DESC LIMIT %(limit)s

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

-- name: ended_jobs
SELECT state, created_at, finished_at FROM jobs
WHERE finished_at >= %(since)s AND erased_at IS NULL AND shadow_of IS NULL
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)

-- name: nth_newest_end
SELECT finished_at FROM ({ended_jobs}) ended ORDER BY finished_at DESC OFFSET %(count)s LIMIT 1

-- name: ends_by_step
-- The row without a step is the whole span's.
SELECT step,
       count(*) FILTER (WHERE state = 'completed'),
       count(*) FILTER (WHERE state = 'failed'),
       count(*) FILTER (WHERE state = 'canceled'),
       percentile_cont(0.5) WITHIN GROUP (ORDER BY seconds) FILTER (WHERE state = 'completed'),
       percentile_cont(0.95) WITHIN GROUP (ORDER BY seconds) FILTER (WHERE state = 'completed')
FROM (
    SELECT state, date_part('epoch', finished_at - created_at) AS seconds,
           floor(date_part('epoch', finished_at - %(since)s) / %(step_seconds)s)::integer AS step
    FROM ({ended_jobs}) ended
) stepped GROUP BY ROLLUP (step)
