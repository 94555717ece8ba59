-- tower-webhook, format 1 to format 2. Processes of the release before stop working when it commits.

-- The rules have moved into the code.
DROP TRIGGER webhook_on_arrival;
DROP TRIGGER webhook_on_incident;
DROP TRIGGER webhook_on_key_taken;
DROP TRIGGER webhook_on_key_freed;
DROP TRIGGER webhook_on_prune;
DROP TRIGGER webhook_on_delete;
DROP INDEX webhook_states_due;
DROP INDEX webhook_states_holder;
DROP INDEX webhook_states_queue;

-- Under the old names, an old process could go on acknowledging events that no worker would see.
ALTER TABLE webhook_events RENAME TO webhook_inbox_events;
ALTER TABLE webhook_states RENAME TO webhook_inbox_states;

-- The column is reused and not dropped, because an application's view may depend on it.
ALTER TABLE webhook_inbox_states RENAME parked TO replayed;
-- The attempts that count towards max_attempts.
ALTER TABLE webhook_inbox_states ADD failures INTEGER NOT NULL DEFAULT 0;
-- The sum of the delays that the handler asked for.
ALTER TABLE webhook_inbox_states ADD waited INTEGER NOT NULL DEFAULT 0;
ALTER TABLE webhook_inbox_states ADD needs_force INTEGER NOT NULL DEFAULT FALSE;
ALTER TABLE webhook_inbox_states ADD erased INTEGER NOT NULL DEFAULT FALSE;
-- One of ready, suspect, parked and delayed.
ALTER TABLE webhook_inbox_states ADD queue TEXT;

UPDATE webhook_inbox_states SET replayed = FALSE, needs_force = status = 'processed',
    failures = max(attempts - crashes - (status IN ('processing', 'processed')), 0),
    queue = CASE status WHEN 'failed' THEN 'delayed'
        WHEN 'received' THEN iif(order_key IS NULL, 'ready', 'parked') END;

-- Only carries the lane to the trigger that adds the state.
ALTER TABLE webhook_inbox_events ADD lane TEXT;
-- For a follow-up, the number of the event that left it.
ALTER TABLE webhook_inbox_events ADD parent INTEGER;
ALTER TABLE webhook_inbox_events ADD imported INTEGER NOT NULL DEFAULT FALSE;
ALTER TABLE webhook_inbox_states ADD lane TEXT NOT NULL DEFAULT '';

-- An event's lane is its tenant. A processed event gets none, and needs one only if it is replayed.
UPDATE webhook_inbox_states AS s SET lane = substr(e.tenant, 1, 100) FROM webhook_inbox_events e
WHERE e.number = s.number AND e.tenant IS NOT NULL AND s.status <> 'processed';

-- Format 1 kept no success in the history. A replay that follows no failure or discard shows one,
-- and so does a replay that follows a failure if later attempts were made before it.
UPDATE webhook_inbox_states AS s SET replayed = TRUE, needs_force = s.needs_force OR h.succeeded
FROM (
    SELECT number, max(coalesce(earlier NOT IN ('failed', 'dead', 'discarded')
        OR (earlier = 'failed' AND attempt > attempt_before), TRUE)) AS succeeded
    FROM (SELECT number, status, attempt, lag(status) OVER w AS earlier, lag(attempt) OVER w AS attempt_before
        FROM webhook_history WINDOW w AS (PARTITION BY number ORDER BY entry))
    WHERE status = 'received' GROUP BY number
) h WHERE s.number = h.number;

INSERT INTO webhook_history (number, at, attempt, status, note)
SELECT number, updated_at, attempts, status, note FROM webhook_inbox_states
WHERE status = 'processed' ORDER BY number;

-- On each order key, one event has the turn: the one that is processing, or else the first due.
UPDATE webhook_inbox_states SET queue = 'ready' WHERE queue = 'parked' AND number IN (
    SELECT first_value(number) OVER (PARTITION BY order_key ORDER BY status, due_at, number)
    FROM webhook_inbox_states WHERE order_key IS NOT NULL AND status IN ('received', 'processing'));

CREATE INDEX webhook_events_parent ON webhook_inbox_events (parent) WHERE parent IS NOT NULL;
CREATE INDEX webhook_states_queue ON webhook_inbox_states (endpoint, queue, lane, due_at)
    WHERE queue = 'ready' OR queue = 'suspect';
CREATE INDEX webhook_states_due ON webhook_inbox_states (endpoint, due_at) WHERE queue = 'delayed';
CREATE INDEX webhook_states_delayed ON webhook_inbox_states (endpoint, updated_at)
    WHERE queue = 'delayed';
CREATE INDEX webhook_states_parked ON webhook_inbox_states (order_key, due_at)
    WHERE queue = 'parked';
CREATE UNIQUE INDEX webhook_states_turn ON webhook_inbox_states (order_key)
    WHERE order_key IS NOT NULL AND (status = 'processing' OR queue = 'ready' OR queue = 'suspect');

-- An old worker's completion must fail when it runs, and not when it is prepared. Otherwise sqlx
-- panics on that connection's thread, and the old process keeps the write lock until it exits.
CREATE VIEW webhook_states AS SELECT * FROM webhook_inbox_states;
CREATE TRIGGER webhook_states_moved INSTEAD OF UPDATE ON webhook_states BEGIN
    SELECT RAISE(ABORT, 'a newer release has migrated the tables; stop this process');
END;

-- Keeps numbers from being used again. Adding AUTOINCREMENT would mean copying every body.
CREATE TABLE webhook_numbers (highest_pruned INTEGER NOT NULL) STRICT;
INSERT INTO webhook_numbers VALUES (0);

-- A row commits with a handler's writes, and goes when the event's state has caught up.
CREATE TABLE webhook_completions (
    number  INTEGER NOT NULL,
    token   INTEGER NOT NULL,
    note TEXT,
    follow_ups TEXT, -- a JSON array
    PRIMARY KEY (number, token)
) STRICT, WITHOUT ROWID;

CREATE TABLE webhook_endpoints (
    endpoint       TEXT PRIMARY KEY,
    body_retention INTEGER,
    key_retention  INTEGER,
    has_rules      INTEGER NOT NULL DEFAULT FALSE, -- its inbox has a key, one_at_a_time or lane
    paused_at      INTEGER,
    progress_at    INTEGER,
    probed_at      INTEGER
) STRICT, WITHOUT ROWID;
INSERT INTO webhook_endpoints (endpoint, has_rules)
SELECT DISTINCT endpoint, TRUE FROM webhook_inbox_states WHERE order_key IS NOT NULL
    OR number IN (SELECT number FROM webhook_inbox_events WHERE alias_hash IS NOT NULL);

-- For each format, the oldest format whose release can keep running on it.
CREATE TABLE webhook_compatibility (version INTEGER PRIMARY KEY, oldest_version INTEGER NOT NULL) STRICT;

INSERT INTO webhook_compatibility VALUES (2, 2);
INSERT INTO webhook_schema VALUES (2);
