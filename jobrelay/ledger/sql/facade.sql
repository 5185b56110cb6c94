-- name: list_predictions
-- The ids bound the index scan, and the times decide.
SELECT job_id FROM jobs
WHERE tenant = %(tenant)s AND shadow_of IS NULL AND starts_with(coalesce(route, model), 'trainings/') = %(trainings)s
  AND (%(user)s::text IS NULL OR "user" = %(user)s)
  AND (%(cursor)s::text IS NULL OR job_id < %(cursor)s)
  AND (%(after)s::timestamptz IS NULL OR job_id >= %(first_id)s AND created_at >= %(after)s)
  AND (%(before)s::timestamptz IS NULL OR job_id < %(end_id)s AND created_at < %(before)s)
ORDER BY job_id DESC LIMIT %(limit)s

-- name: inputs_and_starts
SELECT job_id,
       (SELECT input FROM job_inputs i WHERE i.job_id = j.job_id
        AND (%(bytes_max)s::integer IS NULL OR octet_length(input) <= %(bytes_max)s)),
       (SELECT min(at) FROM timeline t WHERE t.job_id = j.job_id AND state = 'running')
FROM unnest(%(job_ids)b::text[]) j(job_id)

-- name: label_file
INSERT INTO file_labels SELECT asset_id, %(name)s, %(metadata)s FROM assets WHERE asset_id = %(asset_id)s
ON CONFLICT DO NOTHING

-- name: labelled_files
-- One file of any kind, or a page of uploads.
SELECT row_to_json(a)::text, coalesce(uploaded_at, (SELECT finished_at FROM jobs j WHERE j.job_id = a.job_id)),
       l.name, coalesce(l.metadata, '{}')
FROM assets a LEFT JOIN file_labels l USING (asset_id)
WHERE tenant = %(tenant)s AND (asset_id = %(asset_id)s OR %(asset_id)s::text IS NULL AND job_id IS NULL)
  AND (%(cursor)s::text IS NULL OR asset_id < %(cursor)s)
ORDER BY asset_id DESC LIMIT %(limit)s

-- name: lock_fingerprints
SELECT pg_advisory_xact_lock(lock) FROM (
    SELECT DISTINCT hashtextextended(it, 0) AS lock FROM unnest(%(fingerprints)b::text[]) it ORDER BY 1
) locks

-- name: earlier_keyless_creates
-- Nobody is waiting for a job that has been canceled or erased since.
SELECT k.request_key, k.tenant, k.fingerprint, k.request_id, k.process_id, k.retries, k.state, k.begun_at, k.changed_at,
       (SELECT reported_at FROM keyless_reports r WHERE r.process_id = k.process_id), j.job_id IS NOT NULL
FROM json_to_recordset(%(wanted)b::json) n(fingerprint text, state text, seconds float8)
JOIN keyless_creates k ON k.fingerprint = n.fingerprint AND k.state = n.state
                      AND k.changed_at > now() - make_interval(secs => n.seconds)
LEFT JOIN jobs j ON j.request_key = k.request_key AND j.tenant = k.tenant AND j.key_kind = 'caller'
WHERE j.erased_at IS NULL AND j.cancel_requested IS NOT TRUE ORDER BY k.changed_at

-- name: close_keyless_creates
-- A request whose key has passed to a later one changes nothing.
WITH closed AS (
    UPDATE keyless_creates k SET state = n.state, changed_at = now()
    FROM json_to_recordset(%(closed)b::json) n(request_key text, request_id text, state text)
    WHERE k.request_key = n.request_key AND k.request_id = n.request_id
)
INSERT INTO keyless_reports VALUES (%(process_id)s, now()) ON CONFLICT (process_id) DO UPDATE SET reported_at = now()

-- name: open_keyless_creates
INSERT INTO keyless_creates SELECT * FROM json_populate_recordset(NULL::keyless_creates, %(opened)b::json)
ON CONFLICT (request_key) DO UPDATE SET request_id = excluded.request_id, process_id = excluded.process_id,
    retries = excluded.retries, state = excluded.state, changed_at = excluded.changed_at

-- name: commit_without_waiting
SELECT set_config('synchronous_commit', 'off', true)

-- name: forget_keyless_creates
WITH reports AS (
    DELETE FROM keyless_reports WHERE process_id = ANY(ARRAY(
        SELECT process_id FROM keyless_reports WHERE reported_at < now() - make_interval(secs => %(seconds)s)
        FOR UPDATE SKIP LOCKED))
)
DELETE FROM keyless_creates WHERE request_key = ANY(ARRAY(
    SELECT request_key FROM keyless_creates WHERE changed_at < now() - make_interval(secs => %(seconds)s)
    ORDER BY changed_at LIMIT 5000 FOR UPDATE SKIP LOCKED))
