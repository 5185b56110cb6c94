-- A budget or a pause is copied to Kafka as a revocation is. It has one row, and the value with the latest `at` holds.
-- An empty value means that it was lifted.
ALTER TABLE revocations ADD COLUMN value text;

-- `at` rises with each change, even on a promoted server whose clock is behind.
CREATE FUNCTION mirror_value(of_kind text, of_subject text, new_value text) RETURNS void LANGUAGE sql AS $$
    INSERT INTO revocations AS known (kind, subject, number, at, value)
    VALUES (of_kind, of_subject, 0, clock_timestamp(), coalesce(new_value, ''))
    ON CONFLICT (kind, subject, number) DO UPDATE
    SET value = excluded.value, at = greatest(excluded.at, known.at + interval '1 microsecond'), is_sent = false
    WHERE known.value <> excluded.value
$$;

CREATE FUNCTION mirror_budget() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM mirror_value(
        'budget', coalesce(new.tenant || '/' || new."user", old.tenant || '/' || old."user"), new.amount || ' ' || new.period);
    RETURN NULL;
END
$$;

CREATE FUNCTION mirror_pause() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM mirror_value('pause', new.provider, new.paused_by);
    RETURN NULL;
END
$$;

-- Triggers also see what a process of an earlier release changes. The copy would otherwise undo that change.
CREATE TRIGGER mirror_budget AFTER INSERT OR UPDATE OR DELETE ON budgets FOR EACH ROW EXECUTE FUNCTION mirror_budget();

CREATE TRIGGER mirror_pause AFTER UPDATE OF paused_by ON rate_limits
FOR EACH ROW WHEN (old.paused_by IS DISTINCT FROM new.paused_by) EXECUTE FUNCTION mirror_pause();

-- How often `replay --republish` has queued the group's event. Of two runs at once, only one can raise it.
ALTER TABLE groups ADD COLUMN republished integer;
