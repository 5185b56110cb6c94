-- name: list_predictions
-- The ids bound the index scan, and the times decide.
SELECT job_id FROM jobs
WHERE tenant = %(tenant)s AND shadow_of IS NULL AND starts_with(coalesce(route, model), 'trainings/') = %(trainings)s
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
