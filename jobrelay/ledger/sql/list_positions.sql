-- name: claim_list_position
-- Of the processes that ask within one interval, one gets the position. A new one begins now.
INSERT INTO list_positions AS p (provider, listed_until, due_at) VALUES (%(provider)s, now(), now() + %(interval)s)
ON CONFLICT (provider) DO UPDATE SET due_at = excluded.due_at WHERE p.due_at <= now()
RETURNING listed_until, now()

-- name: move_list_position
UPDATE list_positions SET listed_until = greatest(listed_until, %(until)s) WHERE provider = %(provider)s
