-- The page cache. These hold no session, so they are added to a file of storage format 1.
CREATE TABLE IF NOT EXISTS page_views (name TEXT PRIMARY KEY, score REAL NOT NULL) STRICT;
CREATE INDEX IF NOT EXISTS page_views_by_score ON page_views (score, name);

CREATE TABLE IF NOT EXISTS pages (
    name    TEXT NOT NULL,
    variant TEXT NOT NULL,
    ends    INTEGER NOT NULL,
    size    INTEGER NOT NULL,
    record  BLOB NOT NULL,
    UNIQUE (name, variant)
) STRICT;
CREATE INDEX IF NOT EXISTS pages_by_end ON pages (ends);

CREATE TABLE IF NOT EXISTS page_purges (number INTEGER PRIMARY KEY AUTOINCREMENT, purge TEXT NOT NULL) STRICT;
CREATE TABLE IF NOT EXISTS page_leases (name TEXT PRIMARY KEY, ends INTEGER NOT NULL) STRICT;
CREATE TABLE IF NOT EXISTS page_schedule (url TEXT PRIMARY KEY, interval INTEGER NOT NULL) STRICT;

-- `lowest` is the minimum score within `cache.top` at the last count, and `ranked` is the ranking's size.
CREATE TABLE IF NOT EXISTS page_totals (bytes INTEGER NOT NULL, ranked INTEGER NOT NULL, lowest REAL) STRICT;
INSERT INTO page_totals SELECT 0, 0, NULL WHERE NOT EXISTS (SELECT 1 FROM page_totals);
CREATE TRIGGER IF NOT EXISTS page_kept AFTER INSERT ON pages BEGIN
    UPDATE page_totals SET bytes = bytes + new.size;
END;
CREATE TRIGGER IF NOT EXISTS page_dropped AFTER DELETE ON pages BEGIN
    UPDATE page_totals SET bytes = bytes - old.size;
END;
CREATE TRIGGER IF NOT EXISTS page_ranked AFTER INSERT ON page_views BEGIN
    UPDATE page_totals SET ranked = ranked + 1;
END;
CREATE TRIGGER IF NOT EXISTS page_unranked AFTER DELETE ON page_views BEGIN
    UPDATE page_totals SET ranked = ranked - 1;
END;
