-- tower-webhook, format 2 to format 3. Apply it in one transaction. If it fails on a lock timeout,
-- nothing has changed: apply it again. Processes that know only format 2 keep running.

SET LOCAL statement_timeout = 0;
-- New tables go beside the old ones, which need not be in the first schema of the search path.
SELECT set_config('search_path', relnamespace::regnamespace::text, TRUE)
FROM pg_class WHERE oid = 'webhook_schema'::regclass;
-- This lock holds up no reads or writes, and waiting for it makes autovacuum give way.
SET LOCAL lock_timeout = '5s';
LOCK webhook_inbox_states, webhook_endpoints IN SHARE UPDATE EXCLUSIVE MODE;
SET LOCAL lock_timeout = '500ms';
LOCK webhook_inbox_states, webhook_endpoints;

-- Whether the running attempt is the only one in its process.
ALTER TABLE webhook_inbox_states ADD isolated boolean NOT NULL DEFAULT FALSE;
-- For a dead event whose `on_dead` call has not finished: when a worker may make the call again.
ALTER TABLE webhook_inbox_states ADD notify_at bigint;
-- A copy of the event's type if it had no handler, so that counting such events reads one index.
ALTER TABLE webhook_inbox_states ADD unhandled_type text COLLATE "C";
CREATE INDEX webhook_states_notices ON webhook_inbox_states (endpoint, notify_at)
    WHERE notify_at IS NOT NULL;
CREATE INDEX webhook_states_unhandled ON webhook_inbox_states (unhandled_type, endpoint)
    WHERE status = 'processed' AND note = 'unhandled' AND NOT pruned;

-- Sets of bits: 1 key, 2 one_at_a_time, 4 lane, 8 event_types, 16 tenant, 32 no tenant, 64 id scope,
-- 128 recorded by a receiver.
ALTER TABLE webhook_endpoints ADD receiver_rules bigint NOT NULL DEFAULT 0;
ALTER TABLE webhook_endpoints ADD worker_rules bigint NOT NULL DEFAULT 0;

-- Imports are checked against the rules that each endpoint's stored deliveries show.
INSERT INTO webhook_endpoints (endpoint) SELECT DISTINCT endpoint FROM webhook_counts WHERE TRUE
ON CONFLICT DO NOTHING;
UPDATE webhook_endpoints AS p SET receiver_rules = coalesce((
    SELECT max(CASE WHEN business_key IS NULL THEN 0 ELSE 1 END)
        + max(CASE WHEN order_key IS NULL THEN 0 ELSE 2 END)
        + max(CASE WHEN lane <> coalesce(tenant, '') THEN 4 ELSE 0 END)
        + max(CASE WHEN tenant IS NULL THEN 0 ELSE 16 END)
        + max(CASE WHEN tenant IS NULL THEN 32 ELSE 0 END)
    FROM webhook_inbox_events WHERE parent IS NULL AND NOT imported AND number = ANY (ARRAY(
        SELECT number FROM webhook_inbox_states s WHERE s.endpoint = p.endpoint
        ORDER BY status DESC, number DESC LIMIT 10000))), 0);

-- An advisory lock gives each order key one holder. A unique index would also check that, but
-- beside an old snapshot each check reads every earlier version of the key's rows.
DROP INDEX webhook_states_turn;
CREATE INDEX webhook_states_turn ON webhook_inbox_states (order_key, updated_at)
    WHERE order_key IS NOT NULL AND (status = 'processing' OR queue = 'ready' OR queue = 'suspect');

-- Each running worker renews its row.
CREATE TABLE webhook_workers (
    endpoint        text COLLATE "C" NOT NULL,
    id              bigint NOT NULL,
    handlers        text NOT NULL, -- a JSON object
    body_retention  bigint,
    key_retention   bigint,
    retention_since bigint NOT NULL,
    renewed_at      bigint NOT NULL,
    PRIMARY KEY (endpoint, id)
);

-- The new table gets the privileges of the existing ones, in place of the default privileges.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT format(CASE c.oid WHEN 'webhook_workers'::regclass
                THEN 'REVOKE %s ON webhook_workers FROM %s' ELSE 'GRANT %s ON webhook_workers TO %s' END,
            privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_class c, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE c.oid IN ('webhook_workers'::regclass, 'webhook_endpoints'::regclass)
            AND grantee <> (SELECT relowner FROM pg_class WHERE oid = 'webhook_workers'::regclass)
        ORDER BY c.oid <> 'webhook_workers'::regclass
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

INSERT INTO webhook_compatibility VALUES (3, 2);
INSERT INTO webhook_schema VALUES (3);
