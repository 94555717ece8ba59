// Runs two replicas of the service against deliveries that Stripe's SDK signs, with stand-ins on
// loopback for Stripe's API, the mail service and the alert channel.
//
//   NODE_PATH=… DATABASE_URL=postgres://…/an_empty_database node check.mjs target/debug/stripe-example
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const Stripe = createRequire(import.meta.url)("stripe");
const secret = "whsec_aMadeUpSecretForThisCheck0123456";
const seen = { mails: [], alerts: [], fetches: 0, fetching: 0, overlapped: false, mailIsDown: true };

const standIn = createServer(async (request, response) => {
  const body = await text(request);
  if (request.url === "/mail") {
    seen.mails.push({ key: request.headers["idempotency-key"], sent: !seen.mailIsDown });
    response.statusCode = seen.mailIsDown ? 503 : 200;
  } else if (request.url === "/alert") {
    seen.alerts.push(JSON.parse(body).text);
  } else if (request.url !== "/v1/subscriptions/sub_1") {
    response.statusCode = 404;
  } else {
    seen.overlapped ||= ++seen.fetching > 1;
    await sleep(50);
    seen.fetching--;
    response.statusCode = ++seen.fetches === 1 ? 429 : 200;
  }
  response.end(JSON.stringify({ status: "past_due" }));
}).listen(0, "127.0.0.1");
await once(standIn, "listening");
const origin = `http://127.0.0.1:${standIn.address().port}`;

const env = {
  ...process.env, ADDRESS: "127.0.0.1:0", STRIPE_WEBHOOK_SECRET: secret, STRIPE_API_KEY: "sk_test_x",
  STRIPE_API_URL: origin, MAIL_URL: `${origin}/mail`, ALERT_URL: `${origin}/alert`,
};
const replicas = [0, 1].map(() => spawn(process.argv[2], { env, stdio: ["ignore", "pipe", "inherit"] }));
process.on("exit", () => replicas.forEach((replica) => replica.kill("SIGKILL")));
setTimeout(() => assert.fail("the check took more than 90 s"), 90_000).unref();
const urls = await Promise.all(replicas.map((replica) => new Promise((resolve) =>
  replica.stdout.on("data", (output) => `${output}`.replace(/Listening on (\S+)/, (_, url) => resolve(url))))));

async function deliver(id, type, object, key = secret) {
  const payload = JSON.stringify({ id, object: "event", type, data: { object } }, null, 2);
  const signature = Stripe.webhooks.generateTestHeaderString({ payload, secret: key });
  const headers = { "content-type": "application/json; charset=utf-8", "stripe-signature": signature };
  const post = (url) => fetch(`${url}/webhooks/stripe`, { method: "POST", headers, body: payload });
  return (await Promise.all(urls.map(post))).map((response) => response.status);
}
const query = (sql) => `${execFileSync("psql", ["-Atc", sql, process.env.DATABASE_URL])}`.trim();
async function until(condition) {
  while (!condition()) await sleep(100);
}

const invoice = { id: "in_1", customer: "cus_1", customer_email: "ada@example.com", amount_paid: 1200 };
assert.deepEqual(await deliver("evt_forged", "invoice.paid", invoice, "whsec_wrong"), [400, 400]);
assert.deepEqual(await deliver("evt_paid", "invoice.paid", invoice), [200, 200]);
await until(() => seen.mails.length > 0);
assert.equal(query("SELECT sum(amount) FROM payments"), "1200", "booked while the mail server is down");
seen.mailIsDown = false;

for (const kind of ["deleted", "updated", "created", "resumed"]) {
  await deliver(`evt_${kind}`, `customer.subscription.${kind}`, { id: "sub_1", status: "active" });
}
await deliver("evt_gone", "customer.subscription.updated", { id: "sub_gone" });
await deliver("evt_other", "charge.succeeded", {});
await until(() => query("SELECT count(*) FROM webhook_inbox_states WHERE due_at IS NOT NULL") === "0");

assert.equal(query("SELECT sum(amount) FROM payments"), "1200");
assert.equal(query("SELECT status FROM subscriptions"), "past_due");
assert.equal(query("SELECT count(*) FROM webhook_inbox_events WHERE id = 'evt_other'"), "0");
assert.deepEqual([seen.fetches, seen.overlapped], [5, false]);
assert.equal(seen.mails.filter((mail) => mail.sent).length, 1);
assert.equal(new Set(seen.mails.map((mail) => mail.key)).size, 1);
assert.deepEqual(seen.alerts, ["Event evt_gone is dead: could not fetch the subscription: it does not exist"]);
for (const route of ["ready", "workers"]) assert.equal((await fetch(`${urls[0]}/${route}`)).status, 200);

const exits = replicas.map((replica) => once(replica, "exit"));
replicas.forEach((replica, n) => replica.kill(["SIGTERM", "SIGINT"][n]));
assert.deepEqual(await Promise.all(exits), [[0, null], [0, null]]);
standIn.close();
console.log("The Stripe example works.");
