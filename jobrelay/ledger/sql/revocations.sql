-- name: add_revocations
INSERT INTO revocations (kind, subject, number, at)

-- name: collect_revocations
-- Finds those that a release without this table made.
{add_revocations}
SELECT 'key', key_id, 0, revoked_at FROM api_keys WHERE revoked_at IS NOT NULL
UNION ALL SELECT 'links', asset_id, link_epoch, now() FROM assets WHERE link_epoch > 0
UNION ALL SELECT 'callback_secret', tenant COLLATE "C", generation, rotated_at FROM callback_secrets
ON CONFLICT DO NOTHING

-- name: unsent_revocations
SELECT {this_server}, coalesce(json_agg(unsent), '[]')::text
FROM (SELECT kind, subject, number, at, value FROM revocations WHERE NOT is_sent ORDER BY at LIMIT %(limit)s) unsent

-- name: mark_revocations_sent
UPDATE revocations r SET is_sent = true FROM json_populate_recordset(NULL::revocations, %(revocations)s::json) n
WHERE (r.kind, r.subject, r.number) = (n.kind, n.subject, n.number) AND (r.value IS NULL OR r.at = n.at)

-- name: follow_revocations_topic
-- A topic with a new id is empty, so everything is sent again.
WITH changed AS (
    UPDATE publisher SET revocations_topic_id = %(topic_id)s, revocations_offset = 0
    WHERE revocations_topic_id IS DISTINCT FROM %(topic_id)s RETURNING true
)
UPDATE revocations SET is_sent = false WHERE EXISTS (SELECT FROM changed) AND is_sent

-- name: revocations_offset
SELECT coalesce(revocations_offset, 0) FROM publisher

-- name: learn_revocations
-- The offset moves only from where the reading began: there may have been a failover since.
WITH moved AS (
    UPDATE publisher SET revocations_offset = %(end)s
    WHERE revocations_offset = %(start)s AND revocations_topic_id = %(topic_id)s
)
-- Compaction keeps the last record of a key. If that is not the latest value, the latest is sent again.
INSERT INTO revocations AS known (kind, subject, number, at, value, is_sent)
SELECT DISTINCT ON (kind, subject, number) kind, subject, number, at, value,
       value IS NULL OR at = first_value(at) OVER (PARTITION BY kind, subject, number ORDER BY ordinality DESC)
FROM json_populate_recordset(NULL::revocations, %(revocations)s::json) WITH ORDINALITY
ORDER BY kind, subject, number, at DESC
ON CONFLICT (kind, subject, number) DO UPDATE
SET value = CASE WHEN excluded.at > known.at THEN excluded.value ELSE known.value END,
    at = greatest(excluded.at, known.at), is_sent = excluded.is_sent AND excluded.at > known.at
WHERE known.value IS NOT NULL AND (excluded.at <> known.at OR NOT excluded.is_sent)
RETURNING true

-- name: enforce_revocations
-- Each change only goes forward, so neither their order nor a repeat matters.
WITH keys AS (
    UPDATE api_keys SET revoked_at = r.at FROM revocations r
    WHERE r.kind = 'key' AND r.subject = key_id AND revoked_at IS NULL
), links AS (
    UPDATE assets SET link_epoch = r.number
    FROM (SELECT subject, max(number) AS number FROM revocations WHERE kind = 'links' GROUP BY subject) r
    WHERE r.subject = asset_id AND link_epoch < r.number
      AND NOT EXISTS (SELECT FROM revocations WHERE kind = 'upload' AND subject = asset_id)
), secrets AS (
    INSERT INTO callback_secrets AS known
    SELECT DISTINCT ON (subject) subject, number, at FROM revocations WHERE kind = 'callback_secret'
    ORDER BY subject, number DESC
    ON CONFLICT (tenant) DO UPDATE SET generation = excluded.generation, rotated_at = excluded.rotated_at
    WHERE known.generation < excluded.generation
), wanted_budgets AS (
    SELECT split_part(subject, '/', 1) AS tenant, substr(subject, strpos(subject, '/') + 1) AS "user",
           nullif(split_part(value, ' ', 1), '')::numeric AS amount, split_part(value, ' ', 2) AS period
    FROM revocations WHERE kind = 'budget'
), set_budgets AS (
    INSERT INTO budgets (tenant, "user", amount, period)
    SELECT * FROM wanted_budgets WHERE amount IS NOT NULL EXCEPT SELECT tenant, "user", amount, period FROM budgets
    ON CONFLICT (tenant, "user") DO UPDATE SET amount = excluded.amount, period = excluded.period
), lifted_budgets AS (
    DELETE FROM budgets b USING wanted_budgets w WHERE (b.tenant, b."user") = (w.tenant, w."user") AND w.amount IS NULL
), pauses AS (
    INSERT INTO rate_limits (provider, calls, paused_by)
    SELECT subject COLLATE "default", 'create', nullif(value, '') FROM revocations WHERE kind = 'pause'
    EXCEPT SELECT provider, calls, paused_by FROM rate_limits
    ON CONFLICT (provider, calls) DO UPDATE SET paused_by = excluded.paused_by
), erased AS (
    DELETE FROM assets USING revocations r WHERE r.kind = 'upload' AND r.subject = asset_id AND job_id IS NULL
    RETURNING key
)
{discard_erased_uploads}
