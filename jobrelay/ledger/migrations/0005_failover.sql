ALTER TABLE publisher
    -- The running server on which the ledger was last found to fit the log. On any other, no job is changed.
    ADD COLUMN checked_on    text,
    -- That server's history. It survives a restart, and changes with a promotion or a restore.
    ADD COLUMN lineage       text,
    -- This ledger holds everything before these offsets, so a recovery reads on from them.
    ADD COLUMN log_offsets   json,
    ADD COLUMN recovered_at  timestamptz,
    -- Set from a recovery until the providers' lists have been searched for jobs that it could not bring back.
    ADD COLUMN orphans_since timestamptz;
