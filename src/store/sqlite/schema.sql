-- Storage format 1. Times are milliseconds since the Unix epoch.
CREATE TABLE sessions (
    id           TEXT NOT NULL,
    realm        TEXT NOT NULL,
    secret       TEXT,
    retired      TEXT NOT NULL,
    user         TEXT,
    former_user  TEXT,
    data         TEXT NOT NULL,
    expires      INTEGER NOT NULL,
    seen         INTEGER NOT NULL,
    started      INTEGER NOT NULL,
    created      INTEGER NOT NULL,
    idle_timeout INTEGER,
    remembered   INTEGER NOT NULL,
    provisional  INTEGER NOT NULL,
    notes        TEXT NOT NULL,
    reported_user TEXT,
    -- Set from the `created` event until the event that ends the session.
    listed       INTEGER NOT NULL,
    origin       TEXT,
    UNIQUE (id, realm)
) STRICT;
CREATE INDEX sessions_by_expiry ON sessions (listed, expires);
CREATE INDEX sessions_by_activity ON sessions (seen, id) WHERE listed;
CREATE INDEX guests_by_activity ON sessions (seen, id) WHERE listed AND coalesce(user, reported_user) IS NULL;
CREATE INDEX sessions_by_user ON sessions (coalesce(user, reported_user)) WHERE listed;
CREATE INDEX provisional_sessions ON sessions (created) WHERE provisional;

-- A name starts with `b:` for a blob and `l:` for a lock, whose content is its token.
CREATE TABLE blobs (
    id      TEXT NOT NULL,
    name    TEXT NOT NULL,
    ends    INTEGER,
    content BLOB NOT NULL,
    UNIQUE (id, name)
) STRICT;

CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    time     INTEGER NOT NULL,
    kind     TEXT NOT NULL,
    realm    TEXT NOT NULL,
    id       TEXT NOT NULL,
    user     TEXT,
    data     TEXT,
    sealed   TEXT
) STRICT;

CREATE TABLE jobs (job TEXT PRIMARY KEY, holder TEXT NOT NULL, ends INTEGER NOT NULL, progress TEXT NOT NULL) STRICT;

-- Counting an index would make each insert take time linear in the number of sessions.
CREATE TABLE totals (provisional INTEGER NOT NULL, listed INTEGER NOT NULL) STRICT;
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER inserted AFTER INSERT ON sessions BEGIN
    UPDATE totals SET provisional = provisional + new.provisional, listed = listed + new.listed;
END;
CREATE TRIGGER changed AFTER UPDATE ON sessions WHEN old.provisional != new.provisional OR old.listed != new.listed BEGIN
    UPDATE totals SET provisional = provisional + new.provisional - old.provisional, listed = listed + new.listed - old.listed;
END;
CREATE TRIGGER deleted AFTER DELETE ON sessions BEGIN
    UPDATE totals SET provisional = provisional - old.provisional, listed = listed - old.listed;
    DELETE FROM blobs WHERE id = old.id;
END;

PRAGMA user_version = 1;
