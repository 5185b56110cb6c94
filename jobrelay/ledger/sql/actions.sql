-- name: log_action
INSERT INTO actions (action, via, actor, key_id, tenant, subject, details, count)
SELECT action, via, actor, key_id, tenant, subject, details, %(count)s::integer
FROM json_populate_recordset(NULL::actions, %(action)s::json)

-- name: plan_for_values
-- A statement with optional filters has no one plan that suits them all.
SELECT set_config('plan_cache_mode', 'force_custom_plan', true)

-- name: newest_actions
SELECT to_json(a)::text FROM actions a
WHERE (%(before)s::bigint IS NULL OR id < %(before)s)
  AND (%(action)s::text IS NULL OR action = %(action)s)
  AND (%(subject)s::text IS NULL OR subject IN (%(subject)s, %(digest)s) OR starts_with(subject, %(reviews)s))
  AND (%(key_id)s::text IS NULL OR key_id = %(key_id)s)
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
  AND (%(since)s::timestamptz IS NULL OR at >= %(since)s)
  AND (%(until)s::timestamptz IS NULL OR at < %(until)s)
ORDER BY id DESC LIMIT %(limit)s
