-- name: any_discarded_events
SELECT true FROM discarded_events LIMIT 1

-- name: discarded_events
SELECT fingerprint FROM discarded_events WHERE fingerprint = ANY(%(fingerprints)b::bytea[])

-- name: add_discarded_events
INSERT INTO discarded_events SELECT unnest(%(fingerprints)b::bytea[]) ORDER BY 1 ON CONFLICT DO NOTHING

-- name: remove_unmatched_events
DELETE FROM unmatched_events WHERE id = ANY(%(ids)b::bigint[]) RETURNING id, provider, provider_job_id, provider_status
