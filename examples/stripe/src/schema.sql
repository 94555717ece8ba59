CREATE TABLE IF NOT EXISTS payments (invoice text NOT NULL, customer text NOT NULL, amount bigint NOT NULL);
CREATE TABLE IF NOT EXISTS subscriptions (id text PRIMARY KEY, status text NOT NULL);
