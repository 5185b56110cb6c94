-- name: is_still_unmatched
NOT EXISTS (
    SELECT FROM operations o WHERE o.provider = u.provider AND o.resource_id = u.provider_job_id
        AND o.kind = 'create' AND NOT o.borrowed)

-- name: uncertain_creates
-- Those that may have reached this account. A restore may have forgotten that a job fell back to it.
operations c WHERE c.uncertain_since IS NOT NULL AND (c.provider = %(provider)s OR c.doubt = 'restored' AND EXISTS (
    SELECT FROM jobs j, json_array_elements(j.targets) target
    WHERE j.job_id = c.job_id AND target->>'provider' = %(provider)s))

-- name: park_events
INSERT INTO unmatched_events (
    provider, provider_job_id, provider_status, partial, observation, origin, received_at, source, adoption)
SELECT provider, provider_job_id, provider_status, partial, observation, origin, received_at, source, adoption
FROM json_populate_recordset(NULL::unmatched_events, %(events)b::json)
ON CONFLICT ON CONSTRAINT one_row_per_status DO NOTHING

-- name: take_parked_events
-- Takes events whose provider job has been bound since, and those that may be adopted. One that may
-- belong to a create of ours stays until every create sent before it is resolved.
-- One that calls for a status read stays too, while the model for that read is unknown.
-- Without adoption only recent rows are looked at: polling covers a job that is bound later.
WITH unresolved AS (
    SELECT min(sent_at) AS since FROM operations WHERE %(adopting)s AND (job_id, kind, attempt) IN (
        SELECT job_id, kind, attempt FROM {uncertain_creates}
        UNION ALL
        SELECT o.job_id, o.kind, o.attempt FROM tasks t JOIN operations o ON o.job_id = t.job_id
        WHERE t.provider = %(provider)s AND t.kind = 'lookup' AND o.kind = 'create' AND o.state = 'sent')
), ready AS (
    SELECT u.id, o.job_id FROM unmatched_events u
    LEFT JOIN operations o ON o.provider = u.provider AND o.resource_id = u.provider_job_id
        AND o.kind = 'create' AND NOT o.borrowed
    WHERE u.provider = %(provider)s
      AND coalesce(u.provider_job_id = ANY(%(named)b::text[]), true)
      AND u.parked_at > CASE WHEN %(adopting)s OR %(named)b::text[] IS NOT NULL THEN '-infinity'
                             ELSE now() - interval '2 minutes' END
      AND (o.job_id IS NOT NULL OR %(adopting)s AND NOT (%(needs_model)s AND u.partial AND u.adoption->>'model' IS NULL) AND (
          u.origin = 'foreign' OR u.origin = 'orphan' AND %(named)b::text[] IS NOT NULL
          OR u.origin = 'unknown' AND u.parked_at < coalesce((SELECT since FROM unresolved), 'infinity')))
    ORDER BY u.parked_at LIMIT %(limit)s FOR UPDATE OF u SKIP LOCKED
), taken AS (
    DELETE FROM unmatched_events u USING ready WHERE u.id = ready.id
    RETURNING u.id, ready.job_id, u.observation, u.source, u.adoption
)
SELECT json_build_array(job_id, observation, coalesce(source, 'webhook'), adoption)::text FROM taken ORDER BY id

-- name: parked_adoption
SELECT adoption::text FROM unmatched_events
WHERE provider = %(provider)s AND provider_job_id = %(provider_job_id)s AND adoption IS NOT NULL ORDER BY id LIMIT 1

-- name: list_unmatched_events
SELECT id, provider, provider_job_id, provider_status, received_at FROM unmatched_events u
WHERE id < %(before)s AND {is_still_unmatched}
ORDER BY id DESC LIMIT %(limit)s


-- name: named_unmatched_events
SELECT id, provider, provider_job_id FROM unmatched_events WHERE id = ANY(%(ids)b::bigint[]) ORDER BY id

-- name: unidentified_events
-- Only while a create is uncertain, so that other applications' jobs are not read without need.
SELECT DISTINCT provider_job_id FROM unmatched_events
WHERE provider = %(provider)s AND origin = 'unknown' AND parked_at >= (SELECT min(sent_at) FROM {uncertain_creates})
LIMIT %(limit)s

-- name: set_event_origin
UPDATE unmatched_events SET origin = %(origin)s WHERE provider = %(provider)s AND provider_job_id = %(provider_job_id)s
