-- What a caller said of a file that it uploaded through the facade. It is only ever echoed.
CREATE TABLE file_labels (
    asset_id text COLLATE "C" PRIMARY KEY REFERENCES assets ON DELETE CASCADE,
    name     text NOT NULL,
    metadata text NOT NULL
);

CREATE INDEX uploads_by_tenant ON assets (tenant, asset_id) WHERE job_id IS NULL;
