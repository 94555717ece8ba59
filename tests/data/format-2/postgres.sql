SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.webhook_compatibility (
    version bigint NOT NULL,
    oldest_version bigint NOT NULL
);
CREATE TABLE public.webhook_completions (
    number bigint NOT NULL,
    token bigint NOT NULL,
    note text,
    follow_ups text
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='50000');
CREATE TABLE public.webhook_counts (
    endpoint text NOT NULL COLLATE pg_catalog."C",
    slot bigint NOT NULL,
    hour bigint NOT NULL,
    arrived bigint NOT NULL,
    stored bigint NOT NULL
)
WITH (fillfactor='20');
CREATE TABLE public.webhook_endpoints (
    endpoint text NOT NULL COLLATE pg_catalog."C",
    body_retention bigint,
    key_retention bigint,
    has_rules boolean DEFAULT false NOT NULL,
    paused_at bigint,
    progress_at bigint,
    probed_at bigint
);
CREATE TABLE public.webhook_inbox_events (
    number bigint NOT NULL,
    id_hash bigint NOT NULL,
    alias_hash bigint,
    order_key bigint,
    signed_at bigint,
    received_at bigint NOT NULL,
    key bytea NOT NULL,
    endpoint text NOT NULL COLLATE pg_catalog."C",
    tenant text,
    provider text NOT NULL,
    id text NOT NULL,
    business_key text,
    event_type text COLLATE pg_catalog."C",
    headers text NOT NULL,
    body bytea NOT NULL,
    lane text,
    parent bigint,
    imported boolean DEFAULT false NOT NULL
);
ALTER TABLE ONLY public.webhook_inbox_events ALTER COLUMN body SET COMPRESSION lz4;
CREATE SEQUENCE public.webhook_events_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.webhook_events_number_seq OWNED BY public.webhook_inbox_events.number;
CREATE TABLE public.webhook_history (
    number bigint NOT NULL,
    entry bigint NOT NULL,
    at bigint NOT NULL,
    attempt bigint NOT NULL,
    status text NOT NULL,
    note text
);
CREATE SEQUENCE public.webhook_history_entry_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.webhook_history_entry_seq OWNED BY public.webhook_history.entry;
CREATE TABLE public.webhook_inbox_states (
    number bigint NOT NULL,
    order_key bigint,
    attempts bigint DEFAULT 0 NOT NULL,
    crashes bigint DEFAULT 0 NOT NULL,
    token bigint DEFAULT 0 NOT NULL,
    due_at bigint,
    updated_at bigint NOT NULL,
    replayed boolean DEFAULT false NOT NULL,
    pruned boolean DEFAULT false NOT NULL,
    endpoint text NOT NULL COLLATE pg_catalog."C",
    status text DEFAULT 'received'::text NOT NULL COLLATE pg_catalog."C",
    note text,
    failures bigint DEFAULT 0 NOT NULL,
    waited bigint DEFAULT 0 NOT NULL,
    needs_force boolean DEFAULT false NOT NULL,
    erased boolean DEFAULT false NOT NULL,
    queue text COLLATE pg_catalog."C",
    lane text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    CONSTRAINT webhook_states_due_until_finished CHECK ((status = ANY (
CASE
    WHEN (due_at IS NULL) THEN '{processed,dead,discarded}'::text[]
    ELSE '{received,processing,failed}'::text[]
END)))
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='50000');
CREATE TABLE public.webhook_marks (
    key bytea NOT NULL,
    token bigint NOT NULL,
    done boolean NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.webhook_schema (
    version bigint NOT NULL
);
ALTER TABLE ONLY public.webhook_history ALTER COLUMN entry SET DEFAULT nextval('public.webhook_history_entry_seq'::regclass);
ALTER TABLE ONLY public.webhook_inbox_events ALTER COLUMN number SET DEFAULT nextval('public.webhook_events_number_seq'::regclass);
INSERT INTO public.webhook_compatibility VALUES (2, 2);
INSERT INTO public.webhook_completions VALUES (14, 4482330463998086146, 'booked', '[[[9,9,9,9,9,9,9,9,9,9,9,9,9,9,9,9],14,"acme",["paused","standard","committed/receipt/1","receipt","acme","","2"]]]');
INSERT INTO public.webhook_counts VALUES ('test', 137, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('test', 141, 499745, 2, 2);
INSERT INTO public.webhook_counts VALUES ('test', 143, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('test', 136, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('test', 138, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('test', 139, 499745, 2, 2);
INSERT INTO public.webhook_counts VALUES ('paused', 142, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('paused', 139, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('paused', 136, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('paused', 138, 499745, 1, 1);
INSERT INTO public.webhook_counts VALUES ('paused', 141, 499745, 2, 2);
INSERT INTO public.webhook_endpoints VALUES ('test', 3153600000000, 3153600000000, true, NULL, NULL, NULL);
INSERT INTO public.webhook_endpoints VALUES ('paused', 3153600000000, 3153600000000, false, 1799083960942, NULL, NULL);
INSERT INTO public.webhook_history VALUES (1, 1, 1799083960833, 1, 'processed', 'done');
INSERT INTO public.webhook_history VALUES (2, 2, 1799083960852, 1, 'dead', 'gave up');
INSERT INTO public.webhook_history VALUES (3, 3, 1799083960857, 1, 'failed', 'try again');
INSERT INTO public.webhook_history VALUES (4, 4, 1799083960865, 0, 'discarded', NULL);
INSERT INTO public.webhook_history VALUES (9, 5, 1799083960887, 1, 'processed', 'done');
INSERT INTO public.webhook_history VALUES (10, 6, 1799083960917, 1, 'processed', 'done');
INSERT INTO public.webhook_history VALUES (11, 7, 1799083960922, 1, 'dead', 'no mail');
INSERT INTO public.webhook_history VALUES (12, 8, 1799083960931, 0, 'discarded', NULL);
INSERT INTO public.webhook_inbox_events VALUES (1, 7828681144645345569, NULL, NULL, 1799083960000, 1799083960815, '\x70daa44d5a866cd826116a6699b82b00', 'test', NULL, 'standard', 'processed', NULL, 'ñ', 'content-type: application/json
webhook-id: processed
webhook-timestamp: 1799083960
', '\x7b226e616d65223a2270726f636573736564222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (2, -251267377096095888, NULL, NULL, 1799083960000, 1799083960849, '\x53f0716374f698d429681cf582cd86c4', 'test', NULL, 'standard', 'dead', NULL, 'ñ', 'content-type: application/json
webhook-id: dead
webhook-timestamp: 1799083960
', '\x7b226e616d65223a2264656164222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (3, -3739944368882730750, NULL, NULL, 1799083960000, 1799083960855, '\x6e0713a82c9b9ecdc076a3a462f2f11c', 'test', NULL, 'standard', 'failed', NULL, 'ñ', 'content-type: application/json
webhook-id: failed
webhook-timestamp: 1799083960
', '\x7b226e616d65223a226661696c6564222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (4, 3609642197476242500, NULL, NULL, 1799083960000, 1799083960860, '\xa7dde30574e8d0bd9dafe2c217847ea2', 'test', NULL, 'standard', 'discarded', NULL, 'ñ', 'content-type: application/json
webhook-id: discarded
webhook-timestamp: 1799083960
', '\x7b226e616d65223a22646973636172646564222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (5, -7746873989067888303, NULL, NULL, 1799083960000, 1799083960867, '\x99f33dafc553a2b4e3d8ee3f782cccbc', 'test', NULL, 'standard', 'processing', NULL, 'ñ', 'content-type: application/json
webhook-id: processing
webhook-timestamp: 1799083960
', '\x7b226e616d65223a2270726f63657373696e67222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (6, -7539717780045028355, NULL, -7532348300970775416, 1799083960000, 1799083960869, '\xed897dc5bb039534ac39c3f40ab59255', 'test', NULL, 'standard', 'key holder', NULL, 'ñ', 'content-type: application/json
webhook-id: key holder
webhook-timestamp: 1799083960
', '\x7b226e616d65223a226b657920686f6c646572222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (7, -3687381342197029800, NULL, -7532348300970775416, 1799083960000, 1799083960872, '\x2f4f18a8fdbae3a4c1a819f6d9ee3d63', 'test', NULL, 'standard', 'key waiter', NULL, 'ñ', 'content-type: application/json
webhook-id: key waiter
webhook-timestamp: 1799083960
', '\x7b226e616d65223a226b657920776169746572222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (8, -4547427235699133126, NULL, NULL, 1799083960000, 1799083960875, '\x033fe84d236e92295c26a55fa80f6b59', 'test', NULL, 'standard', 'received', NULL, 'ñ', 'content-type: application/json
webhook-id: received
webhook-timestamp: 1799083960
', '\x7b226e616d65223a227265636569766564222c2274797065223a22c3b1227d', '', NULL, false);
INSERT INTO public.webhook_inbox_events VALUES (9, -9212362445307525626, NULL, NULL, NULL, 1799083960879, '\xd9dd1999de14d92835c70cdd9c9a143c', 'paused', 'acme', 'standard', 'pruned', NULL, 'ñ', '', '\x', 'acme', NULL, true);
INSERT INTO public.webhook_inbox_events VALUES (10, -3627715186234368095, NULL, NULL, NULL, 1799083960909, '\xb35f1cc918e1c567f38dcae7f7da173d', 'paused', 'acme', 'standard', 'parent', NULL, 'ñ', '', '\x7b226e616d65223a22706172656e74222c2274797065223a22c3b1227d', 'acme', NULL, true);
INSERT INTO public.webhook_inbox_events VALUES (11, 4595208488498332924, NULL, NULL, NULL, 1799083960919, '\x9b1d9d335952812ca31de634e94aa489', 'paused', 'acme', 'standard', 'parent/receipt/1', NULL, 'receipt', '', '\x31', 'follow-up receipt acme', 10, false);
INSERT INTO public.webhook_inbox_events VALUES (12, 5372864824149939739, NULL, NULL, NULL, 1799083960926, '\xcac6eae1366ccc4ad3efbeedde9f93ff', 'paused', 'acme', 'standard', 'erased', NULL, 'ñ', '', '\x', 'acme', NULL, true);
INSERT INTO public.webhook_inbox_events VALUES (13, 1718116103782646143, NULL, NULL, NULL, 1799083960933, '\xe6eac95316238d80ab50961115727f93', 'paused', 'acme', 'standard', 'suspect', NULL, 'ñ', '', '\x7b226e616d65223a2273757370656374222c2274797065223a22c3b1227d', 'acme', NULL, true);
INSERT INTO public.webhook_inbox_events VALUES (14, -6963918121373166241, NULL, NULL, NULL, 1799083960937, '\xf903ff8e2356a801796ccb8bb87967df', 'paused', 'acme', 'standard', 'committed', NULL, 'ñ', '', '\x7b226e616d65223a22636f6d6d6974746564222c2274797065223a22c3b1227d', 'acme', NULL, true);
INSERT INTO public.webhook_inbox_states VALUES (1, NULL, 1, 0, 3580120072646243059, NULL, 1799083960833, false, false, 'test', 'processed', 'done', 0, 0, true, false, NULL, '');
INSERT INTO public.webhook_inbox_states VALUES (2, NULL, 1, 0, -4827043818165506036, NULL, 1799083960852, false, false, 'test', 'dead', 'gave up', 0, 0, false, false, NULL, '');
INSERT INTO public.webhook_inbox_states VALUES (3, NULL, 1, 0, -7628594373954909345, 1799083965407, 1799083960857, false, false, 'test', 'failed', 'try again', 1, 0, false, false, 'delayed', '');
INSERT INTO public.webhook_inbox_states VALUES (4, NULL, 0, 0, -7901713938359962179, NULL, 1799083960865, false, false, 'test', 'discarded', NULL, 0, 0, false, false, NULL, '');
INSERT INTO public.webhook_inbox_states VALUES (5, NULL, 1, 0, -5285876243369375424, 1799083960872, 1799083960871, false, false, 'test', 'processing', NULL, 0, 0, false, false, NULL, '');
INSERT INTO public.webhook_inbox_states VALUES (6, -7532348300970775416, 1, 0, -5285876243369375424, 1799083960872, 1799083960871, false, false, 'test', 'processing', NULL, 0, 0, false, false, NULL, '');
INSERT INTO public.webhook_inbox_states VALUES (7, -7532348300970775416, 0, 0, 0, 1799083960872, 1799083960872, false, false, 'test', 'received', NULL, 0, 0, false, false, 'parked', '');
INSERT INTO public.webhook_inbox_states VALUES (8, NULL, 0, 0, 0, 1799083960875, 1799083960875, false, false, 'test', 'received', NULL, 0, 0, false, false, 'ready', '');
INSERT INTO public.webhook_inbox_states VALUES (9, NULL, 1, 0, -2623105234149586078, NULL, 1799083960887, false, true, 'paused', 'processed', 'done', 0, 0, true, false, NULL, 'acme');
INSERT INTO public.webhook_inbox_states VALUES (10, NULL, 1, 0, -6900819572870165111, NULL, 1799083960917, false, false, 'paused', 'processed', 'done', 0, 0, true, false, NULL, 'acme');
INSERT INTO public.webhook_inbox_states VALUES (11, NULL, 1, 0, -2793665551733091908, NULL, 1799083960922, false, false, 'paused', 'dead', 'no mail', 0, 0, false, false, NULL, 'follow-up receipt acme');
INSERT INTO public.webhook_inbox_states VALUES (12, NULL, 0, 0, -7936082703223013850, NULL, 1799083960931, false, true, 'paused', 'discarded', NULL, 0, 0, false, true, NULL, 'acme');
INSERT INTO public.webhook_inbox_states VALUES (13, NULL, 2, 2, 7, 1799083960936, 1799083960936, false, false, 'paused', 'received', NULL, 0, 0, false, false, 'suspect', 'acme');
INSERT INTO public.webhook_inbox_states VALUES (14, NULL, 1, 0, 4482330463998086146, 1799083960940, 1799083960939, false, false, 'paused', 'processing', NULL, 0, 0, false, false, NULL, 'acme');
INSERT INTO public.webhook_marks VALUES ('\xe924e335f68bc0130ba374078cc28548', 9027316893779148467, true, 4952683960878);
INSERT INTO public.webhook_schema VALUES (1);
INSERT INTO public.webhook_schema VALUES (2);
SELECT pg_catalog.setval('public.webhook_events_number_seq', 14, true);
SELECT pg_catalog.setval('public.webhook_history_entry_seq', 8, true);
ALTER TABLE ONLY public.webhook_compatibility
    ADD CONSTRAINT webhook_compatibility_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.webhook_completions
    ADD CONSTRAINT webhook_completions_pkey PRIMARY KEY (number, token);
ALTER TABLE ONLY public.webhook_counts
    ADD CONSTRAINT webhook_counts_pkey PRIMARY KEY (endpoint, slot);
ALTER TABLE ONLY public.webhook_endpoints
    ADD CONSTRAINT webhook_endpoints_pkey PRIMARY KEY (endpoint);
ALTER TABLE ONLY public.webhook_inbox_events
    ADD CONSTRAINT webhook_events_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.webhook_history
    ADD CONSTRAINT webhook_history_pkey PRIMARY KEY (number, entry);
ALTER TABLE ONLY public.webhook_marks
    ADD CONSTRAINT webhook_marks_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.webhook_schema
    ADD CONSTRAINT webhook_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.webhook_inbox_states
    ADD CONSTRAINT webhook_states_pkey PRIMARY KEY (number, token);
CREATE INDEX webhook_events_alias ON public.webhook_inbox_events USING btree (alias_hash) WHERE (alias_hash IS NOT NULL);
CREATE UNIQUE INDEX webhook_events_key ON public.webhook_inbox_events USING btree (id_hash, key);
CREATE INDEX webhook_events_parent ON public.webhook_inbox_events USING btree (parent) WHERE (parent IS NOT NULL);
CREATE INDEX webhook_events_type ON public.webhook_inbox_events USING btree (event_type, number) WHERE (event_type IS NOT NULL);
CREATE INDEX webhook_marks_expiry ON public.webhook_marks USING btree (expires_at);
CREATE INDEX webhook_states_delayed ON public.webhook_inbox_states USING btree (endpoint, updated_at) WHERE (queue = 'delayed'::text);
CREATE INDEX webhook_states_due ON public.webhook_inbox_states USING btree (endpoint, due_at) WHERE (queue = 'delayed'::text);
CREATE INDEX webhook_states_finished ON public.webhook_inbox_states USING btree (endpoint, pruned, updated_at) WHERE ((due_at IS NULL) AND (status <> 'dead'::text));
CREATE INDEX webhook_states_parked ON public.webhook_inbox_states USING btree (order_key, due_at, number) WHERE (queue = 'parked'::text);
CREATE INDEX webhook_states_queue ON public.webhook_inbox_states USING btree (endpoint, queue, lane, due_at, number) WHERE ((queue = 'ready'::text) OR (queue = 'suspect'::text));
CREATE INDEX webhook_states_status ON public.webhook_inbox_states USING btree (endpoint, status, number);
CREATE UNIQUE INDEX webhook_states_turn ON public.webhook_inbox_states USING btree (order_key) WHERE ((order_key IS NOT NULL) AND ((status = 'processing'::text) OR (queue = 'ready'::text) OR (queue = 'suspect'::text)));
