-- name: lock_user_budgets
SELECT b.tenant, b."user", amount, period
FROM budgets b JOIN (SELECT DISTINCT * FROM unnest(%(tenants)b::text[], %(users)b::text[])) n(tenant, "user")
    ON (b.tenant, b."user") = (n.tenant, n."user")
ORDER BY 1, 2 FOR NO KEY UPDATE OF b

-- name: lock_budgets
SELECT pg_advisory_xact_lock(lock) FROM (
    SELECT DISTINCT hashtextextended('jobrelay budget ' || name, 0) AS lock FROM unnest(%(names)b::text[]) name ORDER BY 1
) locks

-- name: budgets_used
-- One snapshot sees each change either before or after it is folded into the totals.
SELECT CASE WHEN b.provider = '' THEN (
    SELECT coalesce(sum(held), 0) FROM (
        SELECT held FROM usage_totals
        WHERE is_per_user = (b."user" <> '') AND is_month = (b.period <> 'day') AND tenant = b.tenant
          AND "user" = b."user" AND day >= since
        UNION ALL
        SELECT held FROM usage_changes WHERE b."user" <> '' AND tenant = b.tenant AND "user" = b."user" AND day >= since
        UNION ALL
        SELECT held FROM usage_changes WHERE b."user" = '' AND tenant = b.tenant AND day >= since) parts
) ELSE (
    SELECT coalesce(sum(held + account_held), 0) FROM (
        SELECT held, account_held FROM usage_totals
        WHERE NOT is_per_user AND is_month = (b.period <> 'day') AND day >= since AND provider = b.provider
        UNION ALL
        SELECT held, account_held FROM usage_changes WHERE provider = b.provider AND day >= since) parts
) END, CASE WHEN b.period <> 'total' THEN (since + ('1 ' || b.period)::interval) AT TIME ZONE 'UTC' END
FROM ROWS FROM (json_to_recordset(%(budgets)b::json) AS (tenant text, "user" text, provider text, period text))
    WITH ORDINALITY b(tenant, "user", provider, period, place),
LATERAL (SELECT CASE WHEN b.period = 'total' THEN '-infinity'::date
                     ELSE date_trunc(b.period, now() AT TIME ZONE 'UTC')::date END) start(since)
ORDER BY place

-- name: user_budget
SELECT tenant, "user", amount, period FROM budgets WHERE tenant = %(tenant)s AND "user" = %(user)s

-- name: set_user_budget
INSERT INTO budgets VALUES (%(tenant)s, %(user)s, %(amount)s, %(period)s)
ON CONFLICT (tenant, "user") DO UPDATE SET amount = excluded.amount, period = excluded.period
WHERE (budgets.amount, budgets.period) <> (excluded.amount, excluded.period) RETURNING true

-- name: remove_user_budget
DELETE FROM budgets WHERE tenant = %(tenant)s AND "user" = %(user)s RETURNING true
