-- name: ends_with_callback
-- Planned for its values each time, so the filters that are null fold away.
SELECT finished_at, job_id FROM jobs
WHERE finished_at >= %(since)s AND erased_at IS NULL
  AND (%(until)s::timestamptz IS NULL OR finished_at < %(until)s)
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(states)s::text[] IS NULL OR state = ANY(%(states)s::text[]))
  AND (callback_url IS NOT NULL OR tenant = ANY(%(with_endpoint)s::text[]))
  AND (%(ended_before)s::timestamptz IS NULL OR (finished_at, job_id) < (%(ended_before)s, %(id_before)s::text))
ORDER BY finished_at DESC, job_id DESC LIMIT %(limit)s
