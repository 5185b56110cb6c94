-- All that stays of a job after `retention.history_days`: its key stays used, and nothing can bring it back. Digests
-- keep a row small whatever the key's length. A job has a row for each of its provider jobs and resources.
CREATE TABLE reduced_jobs (
    key_digest      uuid NOT NULL,
    provider_digest uuid,
    source_version  bigint,  -- Set if the key is a source's. The digest is then of the source and the action alone.
    finished_at     timestamptz NOT NULL,
    job_id          text COLLATE "C" NOT NULL,
    tenant          text COLLATE "C" NOT NULL
);

CREATE INDEX reduced_jobs_by_id ON reduced_jobs (job_id);
CREATE INDEX reduced_jobs_by_key ON reduced_jobs (key_digest) WHERE source_version IS NULL;
CREATE INDEX reduced_jobs_by_source ON reduced_jobs (key_digest, source_version) WHERE source_version IS NOT NULL;
CREATE INDEX reduced_jobs_by_provider_job ON reduced_jobs (provider_digest) WHERE provider_digest IS NOT NULL;

-- What reduced jobs add to their group's figures, and to the bills that an audit sums. An empty group means none.
CREATE TABLE reduced_totals (
    tenant    text COLLATE "C" NOT NULL,
    "group"   text COLLATE "C" NOT NULL,
    state     text COLLATE "C" NOT NULL,
    jobs      bigint NOT NULL,
    priced    bigint NOT NULL,
    cost      numeric NOT NULL,
    billed    numeric NOT NULL,
    currency  text,
    is_stated boolean,
    PRIMARY KEY (tenant, "group", state)
);

CREATE INDEX erased_jobs_by_age ON jobs (finished_at) WHERE erased_at IS NOT NULL;

-- Digests are stored, so no release may change how they are computed.
CREATE FUNCTION hex_digest(value text, digits integer) RETURNS text LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(value, 'UTF8')), 'hex'), digits);

CREATE FUNCTION key_digest(tenant text, key_kind text, request_key text) RETURNS uuid LANGUAGE sql STABLE
RETURN hex_digest(tenant || ' ' || key_kind || ' ' || request_key, 32)::uuid;

CREATE FUNCTION source_digest(tenant text, source_id text, action text) RETURNS uuid LANGUAGE sql STABLE
RETURN key_digest(tenant, 'source', length(action)::text || ' ' || action || source_id);

-- The id comes first, so that a range finds it in any account.
CREATE FUNCTION provider_digest(provider text, resource_id text) RETURNS uuid LANGUAGE sql STABLE
RETURN (hex_digest(resource_id, 24) || hex_digest(provider, 8))::uuid;

-- The reduced job that has this key. Being volatile, it also sees what has been committed since its caller's statement
-- began. So it finds a job that was reduced while an insert waited for that job's key.
CREATE FUNCTION reduced_holder(tenant text, key_kind text, request_key text, source_id text, action text, version bigint)
RETURNS text LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    digest uuid;
BEGIN
    IF key_kind = 'source' THEN
        digest := source_digest(tenant, source_id, action);
        RETURN (SELECT job_id FROM reduced_jobs r WHERE r.key_digest = digest AND r.source_version = version LIMIT 1);
    END IF;
    digest := key_digest(tenant, key_kind, request_key);
    RETURN (SELECT job_id FROM reduced_jobs r WHERE r.key_digest = digest AND r.source_version IS NULL LIMIT 1);
END $$;
