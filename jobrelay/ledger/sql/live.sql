-- name: live_output
SELECT content, extract(epoch FROM now() - read_at)::float8 FROM live_outputs WHERE job_id = %(job_id)s

-- name: keep_live_output
-- Never a shorter one: Replicate's SDKs would hand the missing tokens to their caller twice.
INSERT INTO live_outputs AS l SELECT job_id, %(output_chars)s, %(content)b, now() FROM jobs
WHERE job_id = %(job_id)s AND finished_at IS NULL
ON CONFLICT (job_id) DO UPDATE SET output_chars = excluded.output_chars, content = excluded.content, read_at = now()
WHERE excluded.output_chars >= l.output_chars

-- name: drop_ended_live_outputs
DELETE FROM live_outputs l WHERE NOT EXISTS (SELECT FROM jobs j WHERE j.job_id = l.job_id AND j.finished_at IS NULL)
