-- name: topics_with_waiting
-- It steps from one topic to the next, so that its cost does not grow with the backlog.
WITH RECURSIVE found (topic) AS (
    SELECT min(topic) FROM waiting_completions
    UNION ALL
    SELECT (SELECT min(topic) FROM waiting_completions WHERE topic > found.topic) FROM found WHERE topic IS NOT NULL
)
SELECT topic FROM found WHERE topic IS NOT NULL

-- name: waiting_topics
SELECT topic, EXISTS (SELECT FROM waiting_completions w WHERE w.topic = t.topic AND in_doubt) FROM ({topics_with_waiting}) t

-- name: add_waiting
INSERT INTO waiting_completions (job_id, topic, finished_at, in_doubt)
SELECT job_id, n.topic, coalesce(j.finished_at, now()), %(in_doubt)s::bool
FROM unnest(%(job_ids)b::text[], %(topics)b::text[]) n (job_id, topic) JOIN jobs j USING (job_id)
ON CONFLICT (job_id) DO UPDATE SET topic = excluded.topic, in_doubt = excluded.in_doubt

-- name: take_waiting
WITH taken AS (
    DELETE FROM waiting_completions WHERE id IN (
        SELECT id FROM unnest(%(topics)b::text[]) t (topic), LATERAL (
            SELECT id FROM waiting_completions w WHERE w.topic = t.topic AND NOT in_doubt
            ORDER BY finished_at, job_id LIMIT %(limit)s) oldest)
    RETURNING job_id, finished_at
)
SELECT job_id FROM taken ORDER BY finished_at, job_id

-- name: add_sealed_row
INSERT INTO outbox (events, batch) VALUES (%(events)s, %(batch)s) RETURNING id

-- name: doubt_all_waiting
UPDATE waiting_completions SET in_doubt = true WHERE NOT in_doubt

-- name: waiting_in_doubt
SELECT id, job_id, finished_at FROM waiting_completions WHERE in_doubt AND topic <> ALL(%(closed)s::text[])
ORDER BY finished_at DESC LIMIT %(limit)s

-- name: drop_waiting
DELETE FROM waiting_completions WHERE id = ANY(%(ids)b::bigint[]) AND in_doubt

-- name: confirm_waiting
UPDATE waiting_completions SET in_doubt = false WHERE id = ANY(%(ids)b::bigint[]) AND in_doubt

-- name: waiting_jobs
SELECT job_id FROM waiting_completions WHERE job_id > %(after)s ORDER BY job_id LIMIT %(limit)s

-- name: jobs_to_republish
SELECT job_id, tenant, route, finished_at FROM jobs
WHERE finished_at >= %(since)s AND finished_at < coalesce(%(until)s::timestamptz, 'infinity')
  AND erased_at IS NULL AND shadow_of IS NULL AND coalesce(tenant = %(tenant)s::text, true)
  AND coalesce(provider = %(provider)s::text, true) AND coalesce(job_id = %(job_id)s::text, true)

-- name: owners_to_republish
SELECT DISTINCT tenant, route FROM ({jobs_to_republish}) chosen

-- name: republish
WITH chosen AS (
    SELECT job_id, topic, finished_at FROM ({jobs_to_republish}) j
    JOIN json_to_recordset(%(owners)s::json) o (tenant text, route text, topic text)
        ON o.tenant = j.tenant AND coalesce(o.route, '') = coalesce(j.route, '')
), added AS (
    INSERT INTO waiting_completions (job_id, topic, finished_at, in_doubt)
    SELECT *, true FROM chosen ON CONFLICT DO NOTHING
)
SELECT count(*) FROM chosen

-- name: waiting_stats
-- The counts stop at 10,000, so that a long backlog cannot make them slow.
SELECT t.topic, count(*), extract(epoch FROM now() - min(since))::float8
FROM ({topics_with_waiting}) t, LATERAL (
    SELECT since FROM waiting_completions w WHERE w.topic = t.topic ORDER BY finished_at, job_id LIMIT 10000) oldest
GROUP BY t.topic
