-- name: take_survey
-- Whichever process comes first does it. It answers with the time since the last one, and otherwise with no row.
UPDATE survey SET surveyed_at = now(), counts = (
    SELECT json_object_agg(provider, counts) FROM (
        SELECT provider, ARRAY[count(*), count(*) FILTER (WHERE is_awaited)] AS counts
        FROM tasks WHERE kind = 'poll' GROUP BY provider) accounts)
FROM (
    SELECT surveyed_at FROM survey WHERE surveyed_at < now() - make_interval(secs => %(seconds)s) FOR UPDATE SKIP LOCKED
) last RETURNING last.surveyed_at, now()

-- name: new_run_times
-- Each comes with what is known of its model. A name too long for an index is left out.
SELECT provider, model, ended.seconds, coalesce(known.seconds, '{}'), coalesce(recent_jobs, 0),
       coalesce(extract(epoch FROM now() - learned_at)::float8, 0)
FROM (
    SELECT provider, model, array_agg(run_seconds) AS seconds FROM (
        SELECT provider, model, run_seconds FROM jobs
        WHERE finished_at > %(since)s AND finished_at <= %(until)s AND erased_at IS NULL
        ORDER BY finished_at DESC LIMIT %(limit)s
    ) newest WHERE run_seconds IS NOT NULL AND octet_length(model) <= 1000 GROUP BY provider, model
) ended LEFT JOIN run_times known USING (provider, model)

-- name: keep_run_times
WITH kept AS (
    INSERT INTO run_times SELECT provider, model, seconds, recent_jobs, now()
    FROM json_populate_recordset(NULL::run_times, %(models)b::json) ORDER BY provider, model
    ON CONFLICT (provider, model) DO UPDATE
    SET seconds = excluded.seconds, recent_jobs = excluded.recent_jobs, learned_at = excluded.learned_at
    RETURNING provider, model
)
DELETE FROM run_times WHERE learned_at < now() - interval '30 days' AND (provider, model) NOT IN (SELECT * FROM kept)

-- name: changed_run_times
SELECT * FROM (
    SELECT provider, model, seconds, learned_at FROM run_times WHERE learned_at > %(since)s
    ORDER BY learned_at DESC LIMIT %(limit)s
) newest ORDER BY learned_at

-- name: surveyed_counts
SELECT counts FROM survey

-- name: open_jobs_among
SELECT job_id FROM jobs
WHERE job_id = ANY(%(job_ids)b::text[]) AND provider = ANY(%(providers)b::text[]) AND finished_at IS NULL AND latch IS NULL
