-- What has been revoked, rotated or erased for good. Each row is also sent to Kafka, so that no restore undoes it.
CREATE TABLE revocations (
    kind    text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,
    -- The link epoch or the secret's generation that begins here. It is 0 for a key or an upload.
    number  integer NOT NULL,
    at      timestamptz NOT NULL DEFAULT now(),
    is_sent boolean NOT NULL DEFAULT false,
    PRIMARY KEY (kind, subject, number)
);

CREATE INDEX unsent_revocations ON revocations (at) WHERE NOT is_sent;
CREATE INDEX assets_with_revoked_links ON assets (asset_id) WHERE link_epoch > 0;

-- This ledger holds every revocation before this offset of the topic that has this id.
ALTER TABLE publisher
    ADD COLUMN revocations_topic_id text,
    ADD COLUMN revocations_offset   bigint;

-- The ids of what a job made at its provider, which no other tenant's job may name.
ALTER TABLE jobs ADD COLUMN resources text[];

CREATE INDEX jobs_by_resource ON jobs USING gin (resources) WITH (fastupdate = off) WHERE resources IS NOT NULL;
CREATE INDEX orphan_events ON unmatched_events (provider, provider_job_id) WHERE origin = 'orphan';
