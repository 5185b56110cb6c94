-- name: list_jobs
-- Planned for its values each time, so the filters that are null fold away.
SELECT job_id FROM jobs
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(state)s::text IS NULL OR state = %(state)s)
  AND (%(job_ids)s::text[] IS NULL OR job_id = ANY(%(job_ids)s::text[]))
  AND (%(states)s::text[] IS NULL OR state = ANY(%(states)s::text[]))
  AND (%(provider)s::text IS NULL OR provider = %(provider)s)
  AND (%(user)s::text IS NULL OR "user" = %(user)s)
  AND (%(group)s::text IS NULL OR "group" = %(group)s)
  AND (%(model)s::text IS NULL OR model = %(model)s)
  AND (%(action)s::text IS NULL OR action = %(action)s)
  AND (%(since)s::timestamptz IS NULL OR job_id >= %(first)s AND created_at >= %(since)s)
  AND (%(until)s::timestamptz IS NULL OR created_at < %(until)s)
  AND (%(source_id)s::text IS NULL OR source_id = %(source_id)s)
  AND (%(request_key)s::text IS NULL OR request_key = %(request_key)s)
  AND (%(provider_job_id)s::text IS NULL OR job_id = ANY(ARRAY(
       SELECT job_id FROM operations WHERE kind = 'create' AND NOT borrowed AND resource_id = %(provider_job_id)s)))
  AND (%(route)s::text IS NULL OR route = %(route)s)
  AND (%(shadows)s AND shadow_of IS NOT NULL OR NOT %(shadows)s AND shadow_of IS NULL
       OR %(shadows)s::boolean IS NULL OR %(provider_job_id)s::text IS NOT NULL)
  AND (%(before)s::text IS NULL OR job_id < %(before)s)
ORDER BY job_id DESC LIMIT %(limit)s

-- name: job_progress
SELECT job_id, finished_at IS NOT NULL, (SELECT max(id) FROM timeline t WHERE t.job_id = j.job_id)
FROM jobs j WHERE job_id = ANY(%(job_ids)b::text[])
UNION ALL
SELECT key, ended_at IS NOT NULL, 0 FROM groups WHERE key = ANY(%(groups)b::text[])

-- name: current_job
-- A retry shares its version with the job that it repeats, so a completed one wins, then the newest.
SELECT job_id FROM jobs
WHERE tenant = %(tenant)s AND source_id = %(source_id)s AND action = %(action)s AND NOT superseded
  AND corrected_by IS NULL
ORDER BY state = 'completed' DESC, job_id DESC LIMIT 1

-- name: timeline
SELECT id, at, kind, state, source, detail FROM timeline WHERE job_id = %(job_id)s AND id > %(after)s ORDER BY id

-- name: list_reviews
SELECT review_id FROM reviews r
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(resolved)s AND resolution IS NOT NULL OR NOT %(resolved)s AND resolution IS NULL)
  AND (%(reason)s::text IS NULL OR reason = %(reason)s)
  AND (%(provider)s::text IS NULL OR (SELECT provider FROM jobs j WHERE j.job_id = r.job_id) = %(provider)s)
  AND (%(since)s::timestamptz IS NULL OR opened_at >= %(since)s)
  AND (%(until)s::timestamptz IS NULL OR opened_at < %(until)s)
  AND (%(after)s::text IS NULL OR review_id > %(after)s)
ORDER BY review_id LIMIT %(limit)s

-- name: jobs_with_candidate
SELECT DISTINCT job_id FROM reviews r JOIN jobs j USING (job_id)
WHERE r.resolution IS NULL AND j.provider = %(provider)s
  AND strpos(r.candidates::text, to_json(%(provider_job_id)s::text)::text) > 0

-- name: resource_of_another_tenant
-- An id belongs to the job whose provider job it is, or else to the first job that reported it. Accounts are not told
-- apart, because two of them may be one project at the provider.
SELECT named.id FROM unnest(%(ids)b::text[]) named (id)
WHERE %(tenant)s <> coalesce(
    (SELECT tenant FROM operations o JOIN jobs USING (job_id)
     WHERE o.resource_id = named.id COLLATE "C" AND o.kind = 'create' AND NOT o.borrowed LIMIT 1),
    (SELECT (array_agg(tenant ORDER BY provider_digest = provider_digest('', named.id), job_id))[1] FROM reduced_jobs
     WHERE provider_digest BETWEEN (hex_digest(named.id, 24) || '00000000')::uuid AND (hex_digest(named.id, 24) || 'ffffffff')::uuid),
    (SELECT (array_agg(tenant ORDER BY job_id))[1] FROM jobs WHERE resources @> ARRAY[named.id]))
LIMIT 1

-- name: superseded_in_chain
WITH RECURSIVE chain AS (
    SELECT unnest(%(job_ids)s::text[]) COLLATE "C" AS job_id
    UNION
    SELECT earlier FROM chain JOIN jobs j USING (job_id),
    LATERAL (SELECT j.after UNION ALL SELECT json_array_elements_text(j.after_all -> 'jobs')) ids(earlier)
)
SELECT job_id FROM chain WHERE (SELECT superseded FROM jobs j WHERE j.job_id = chain.job_id) LIMIT 1
