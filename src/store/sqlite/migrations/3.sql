-- tower-webhook, format 2 to format 3. Processes that know only format 2 keep running.

-- Whether the running attempt is the only one in its process.
ALTER TABLE webhook_inbox_states ADD isolated INTEGER NOT NULL DEFAULT FALSE;
-- For a dead event whose `on_dead` call has not finished: when a worker may make the call again.
ALTER TABLE webhook_inbox_states ADD notify_at INTEGER;
-- A copy of the event's type if it had no handler, so that counting such events reads one index.
ALTER TABLE webhook_inbox_states ADD unhandled_type TEXT;
CREATE INDEX webhook_states_notices ON webhook_inbox_states (endpoint, notify_at)
    WHERE notify_at IS NOT NULL;
CREATE INDEX webhook_states_unhandled ON webhook_inbox_states (unhandled_type, endpoint)
    WHERE status = 'processed' AND note = 'unhandled' AND NOT pruned;

-- Sets of bits: 1 key, 2 one_at_a_time, 4 lane, 8 event_types, 16 tenant, 32 no tenant, 64 id scope,
-- 128 recorded by a receiver.
ALTER TABLE webhook_endpoints ADD receiver_rules INTEGER NOT NULL DEFAULT 0;
ALTER TABLE webhook_endpoints ADD worker_rules INTEGER NOT NULL DEFAULT 0;

-- Imports are checked against the rules that each endpoint's stored deliveries show.
INSERT INTO webhook_endpoints (endpoint) SELECT DISTINCT endpoint FROM webhook_counts WHERE TRUE
ON CONFLICT DO NOTHING;
UPDATE webhook_endpoints AS p SET receiver_rules = coalesce((
    SELECT max(CASE WHEN business_key IS NULL THEN 0 ELSE 1 END)
        + max(CASE WHEN order_key IS NULL THEN 0 ELSE 2 END)
        + max(CASE WHEN lane <> coalesce(tenant, '') THEN 4 ELSE 0 END)
        + max(CASE WHEN tenant IS NULL THEN 0 ELSE 16 END)
        + max(CASE WHEN tenant IS NULL THEN 32 ELSE 0 END)
    FROM webhook_inbox_events WHERE parent IS NULL AND NOT imported AND number IN (
        SELECT number FROM webhook_inbox_states s WHERE s.endpoint = p.endpoint
        ORDER BY status DESC, number DESC LIMIT 10000)), 0);

-- Each running worker renews its row.
CREATE TABLE webhook_workers (
    endpoint        TEXT NOT NULL,
    id              INTEGER NOT NULL,
    handlers        TEXT NOT NULL, -- a JSON object
    body_retention  INTEGER,
    key_retention   INTEGER,
    retention_since INTEGER NOT NULL,
    renewed_at      INTEGER NOT NULL,
    PRIMARY KEY (endpoint, id)
) STRICT, WITHOUT ROWID;

INSERT INTO webhook_compatibility VALUES (3, 2);
INSERT INTO webhook_schema VALUES (3);
