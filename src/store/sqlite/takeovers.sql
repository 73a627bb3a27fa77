CREATE TABLE IF NOT EXISTS takeover_periods (
    realm         TEXT PRIMARY KEY,
    expires_at    INTEGER NOT NULL,
    revoked_count INTEGER NOT NULL
) STRICT;

CREATE TABLE IF NOT EXISTS revoked_takeovers (digest TEXT PRIMARY KEY, expires_at INTEGER NOT NULL) STRICT;
CREATE INDEX IF NOT EXISTS revoked_takeovers_by_end ON revoked_takeovers (expires_at);
