-- tower-webhook, format 1 to format 2. Apply it in one transaction. If it fails on a lock timeout,
-- nothing has changed: apply it again. Processes of the release before stop working when it commits.

SET LOCAL statement_timeout = 0;
-- New tables go beside the old ones, which need not be in the first schema of the search path.
SELECT set_config('search_path', relnamespace::regnamespace::text, TRUE)
FROM pg_class WHERE oid = 'webhook_schema'::regclass;
-- This lock holds up no reads or writes, and waiting for it makes autovacuum give way.
SET LOCAL lock_timeout = '5s';
LOCK webhook_events, webhook_states, webhook_history, webhook_counts, webhook_marks IN SHARE UPDATE EXCLUSIVE MODE;
SET LOCAL lock_timeout = '500ms';
LOCK webhook_events, webhook_states, webhook_history, webhook_counts, webhook_marks;

-- The rules have moved into the code. CASCADE drops the triggers.
DROP FUNCTION webhook_on_write, webhook_on_incident, webhook_on_key_change, webhook_on_prune,
    webhook_on_delete CASCADE;
DROP FUNCTION webhook_insert, webhook_claim, webhook_update, webhook_mark, webhook_now;

-- Under the old names, an old process could go on acknowledging events that no worker would see.
ALTER TABLE webhook_events RENAME TO webhook_inbox_events;
ALTER TABLE webhook_states RENAME TO webhook_inbox_states;

DROP INDEX webhook_states_due, webhook_states_holder, webhook_states_queue;
-- The column is reused and not dropped, because an application's view may depend on it.
ALTER TABLE webhook_inbox_states RENAME parked TO replayed;
-- With the token in the primary key, a completion's FOR KEY SHARE conflicts with every change to
-- an event but a renewal. `needs_force` starts as TRUE, so that processed rows need no rewrite.
ALTER TABLE webhook_inbox_states
    DROP CONSTRAINT webhook_states_pkey,
    ADD CONSTRAINT webhook_states_pkey PRIMARY KEY (number, token),
    ADD failures    bigint NOT NULL DEFAULT 0, -- the attempts that count towards max_attempts
    ADD waited      bigint NOT NULL DEFAULT 0, -- the sum of the delays that the handler asked for
    ADD needs_force boolean NOT NULL DEFAULT TRUE,
    ADD erased      boolean NOT NULL DEFAULT FALSE,
    ADD queue       text COLLATE "C";          -- ready, suspect, parked or delayed
ALTER TABLE webhook_inbox_states ALTER needs_force SET DEFAULT FALSE;

UPDATE webhook_inbox_states SET replayed = FALSE, needs_force = FALSE,
    failures = greatest(attempts - crashes - (status = 'processing')::int, 0),
    queue = CASE status WHEN 'failed' THEN 'delayed'
        WHEN 'received' THEN CASE WHEN order_key IS NULL THEN 'ready' ELSE 'parked' END END
WHERE status <> 'processed';

-- Only carries the lane to the part of the insert that adds the state.
ALTER TABLE webhook_inbox_events ADD lane text;
-- For a follow-up, the number of the event that left it.
ALTER TABLE webhook_inbox_events ADD parent bigint;
ALTER TABLE webhook_inbox_events ADD imported boolean NOT NULL DEFAULT FALSE;
ALTER TABLE webhook_inbox_states ADD lane text COLLATE "C" NOT NULL DEFAULT '';

-- An event's lane is its tenant. A processed event gets none, and needs one only if it is replayed.
UPDATE webhook_inbox_states AS s SET lane = substr(e.tenant, 1, 100) FROM webhook_inbox_events e
WHERE e.number = s.number AND e.tenant IS NOT NULL AND s.status <> 'processed';

-- Format 1 kept no success in the history. A replay that follows no failure or discard shows one,
-- and so does a replay that follows a failure if later attempts were made before it.
UPDATE webhook_inbox_states s SET replayed = TRUE, needs_force = s.needs_force OR h.succeeded
FROM (
    SELECT number, bool_or(coalesce(earlier NOT IN ('failed', 'dead', 'discarded')
        OR (earlier = 'failed' AND attempt > attempt_before), TRUE)) AS succeeded
    FROM (SELECT number, status, attempt, lag(status) OVER w AS earlier, lag(attempt) OVER w AS attempt_before
        FROM webhook_history WINDOW w AS (PARTITION BY number ORDER BY entry)) entries
    WHERE status = 'received' GROUP BY number
) h WHERE s.number = h.number;

INSERT INTO webhook_history (number, at, attempt, status, note)
SELECT number, updated_at, attempts, status, note FROM webhook_inbox_states WHERE status = 'processed';

-- On each order key, one event has the turn: the one that is processing, or else the first due.
UPDATE webhook_inbox_states SET queue = 'ready' WHERE queue = 'parked' AND number IN (
    SELECT DISTINCT ON (order_key) number FROM webhook_inbox_states
    WHERE order_key IS NOT NULL AND status IN ('received', 'processing')
    ORDER BY order_key, status, due_at, number);

CREATE INDEX webhook_events_parent ON webhook_inbox_events (parent) WHERE parent IS NOT NULL;
CREATE INDEX webhook_states_queue ON webhook_inbox_states (endpoint, queue, lane, due_at, number)
    WHERE queue = 'ready' OR queue = 'suspect';
CREATE INDEX webhook_states_due ON webhook_inbox_states (endpoint, due_at) WHERE queue = 'delayed';
CREATE INDEX webhook_states_delayed ON webhook_inbox_states (endpoint, updated_at)
    WHERE queue = 'delayed';
CREATE INDEX webhook_states_parked ON webhook_inbox_states (order_key, due_at, number)
    WHERE queue = 'parked';
CREATE UNIQUE INDEX webhook_states_turn ON webhook_inbox_states (order_key)
    WHERE order_key IS NOT NULL AND (status = 'processing' OR queue = 'ready' OR queue = 'suspect');

-- A row commits with a handler's writes, and goes when the event's state has caught up.
CREATE TABLE webhook_completions (
    number  bigint NOT NULL,
    token   bigint NOT NULL,
    note text,
    follow_ups text, -- a JSON array
    PRIMARY KEY (number, token)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 50000);

CREATE TABLE webhook_endpoints (
    endpoint       text COLLATE "C" PRIMARY KEY,
    body_retention bigint,
    key_retention  bigint,
    has_rules      boolean NOT NULL DEFAULT FALSE, -- its inbox has a key, one_at_a_time or lane
    paused_at      bigint,
    progress_at    bigint,
    probed_at      bigint
);
INSERT INTO webhook_endpoints (endpoint, has_rules)
SELECT DISTINCT endpoint, TRUE FROM webhook_inbox_states WHERE order_key IS NOT NULL
    OR number IN (SELECT number FROM webhook_inbox_events WHERE alias_hash IS NOT NULL);

-- For each format, the oldest format whose release can keep running on it.
CREATE TABLE webhook_compatibility (version bigint PRIMARY KEY, oldest_version bigint NOT NULL);

ANALYZE webhook_inbox_states;
INSERT INTO webhook_compatibility VALUES (2, 2);
INSERT INTO webhook_schema VALUES (2);
