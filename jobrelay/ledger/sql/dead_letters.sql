-- name: add_dead_letters
-- An erased job keeps nothing, not even what comes late.
INSERT INTO dead_letters (record_sha256, record, problem, job_id)
SELECT sha256(record), record, problem, job_id
FROM unnest(%(records)b::bytea[], %(problems)b::text[], %(job_ids)b::text[]) n(record, problem, job_id)
WHERE NOT EXISTS (SELECT FROM jobs j WHERE j.job_id = n.job_id AND j.erased_at IS NOT NULL)
  AND NOT EXISTS (SELECT FROM reduced_jobs r WHERE r.job_id = n.job_id)
ON CONFLICT ON CONSTRAINT one_letter_per_record DO UPDATE SET problem = excluded.problem

-- name: dead_letter_ids
SELECT id FROM dead_letters ORDER BY id LIMIT %(limit)s

-- name: dead_letters
SELECT id, created_at, job_id, problem, record FROM dead_letters WHERE id = ANY(%(ids)b::bigint[]) ORDER BY id

-- name: remove_dead_letters
DELETE FROM dead_letters WHERE record_sha256 = ANY(%(hashes)b::bytea[]) RETURNING true
