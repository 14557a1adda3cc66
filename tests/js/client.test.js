import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { go, newId, until, url } from "./support.js";

const file = process.env.CLIENT_FILE;
const source = file ? readFileSync(file, "utf8") : await (await fetch(`${url}/cellkeep.js`)).text();
const { connect, viewOf } = await import(`data:text/javascript,${encodeURIComponent(source)}`);
const open = () => connect(url, { token: process.env.TOKEN }).session(newId());

function watch(session, context) {
  const seen = { statuses: [], seqs: [] };
  const onView = (view, events) => {
    seen.view = view;
    seen.wasRecovered ||= events.some((event) => event.reason === "recovered");
    seen.seqs.push(...events.map((event) => event.seq).filter(Boolean));
  };
  context.after(session.watch(onView, { onStatus: (status) => seen.statuses.push(status) }));
  return seen;
}

// With workers, a stream that another worker serves stays open.
const hasCrashed = (seen) => seen.statuses.includes("reconnecting") || seen.wasRecovered;

async function assertMatchesSnapshot(session, seen) {
  const snapshot = await session.call("snapshot");
  await until(() => seen.view?.seq === snapshot.seq);
  assert.deepEqual(seen.view, viewOf(snapshot));
}

test("the reducer agrees with the snapshot through tools, approvals, a queue and a rewind", async (t) => {
  const session = open();
  const seen = watch(session, t);
  await session.result((await session.send("add")).run.id);
  const { pending } = await session.result((await session.send("pay")).run.id);
  const queued = await session.send("fail", { on_busy: "enqueue" });
  await assertMatchesSnapshot(session, seen);
  await session.submit(pending[0].call_id, { approved: true });
  assert.equal((await session.result(queued.run.id)).error.message, "No credit.");
  await assertMatchesSnapshot(session, seen);
  await session.result((await session.call("resume", { checkpoint_id: 1 })).run.id);
  await assertMatchesSnapshot(session, seen);
  await session.call("delete");
  await assertMatchesSnapshot(session, seen);
});

test("an admin acts for a user, and headers stand in for a token", { skip: Boolean(file) }, async (t) => {
  const client = connect(url, { headers: { authorization: `Bearer ${process.env.TOKEN}` } });
  const session = client.session(newId(), { caller: "Zoë", claims: { tenant: "a;b" } });
  const seen = watch(session, t);
  await session.result((await session.send("who")).run.id);
  await until(() => seen.view?.messages.length === 4);
  assert.deepEqual(seen.view.messages[2].result, ["Zoë", { tenant: "a;b" }]);
});

test("a kill in mid-reply is followed from the cursor, and a send in the outage lands once", async (t) => {
  const session = open();
  const seen = watch(session, t);
  await until(() => seen.statuses.includes("live"));
  await session.send("crash");
  await until(() => seen.view.preview?.text === "first try ");
  go(session.id);
  await until(() => hasCrashed(seen));
  await session.result((await session.send("hi", { on_busy: "enqueue" })).run.id);
  await assertMatchesSnapshot(session, seen);
  assert.deepEqual(seen.view.messages.map((m) => m.text), ["crash", "crash 1", "hi", "hi 3"]);
  assert.deepEqual(seen.seqs, seen.seqs.map((_, index) => index + 1));
});

// The first release's client kept no order.
test("what is sent in an outage arrives in order, and waiting for one result holds up nothing", { skip: Boolean(file) }, async (t) => {
  const session = open();
  const seen = watch(session, t);
  await until(() => seen.statuses.includes("live"));
  await session.send("crash");
  go(session.id);
  await until(() => hasCrashed(seen));
  const texts = [..."12345678"];
  const sent = await Promise.all(texts.map((text) => session.send(text, { on_busy: "enqueue" })));
  await session.result(sent.at(-1).run.id);
  const { messages } = await session.call("messages");
  assert.deepEqual(messages.filter((m) => m.role === "user").map((m) => m.text), ["crash", ...texts]);

  const other = open();
  const [slow] = await Promise.all([other.send("slow", { wait: true }), other.send("hi", { on_busy: "interrupt" })]);
  assert.deepEqual([slow.result.status, slow.replayed], ["interrupted", false]);
});

test("errors keep their type, and a wrong token ends a subscription", async () => {
  const session = open();
  const { run } = await session.send("slow");
  await assert.rejects(session.send("hi"), { type: "RunStartConflictError", current_run_id: run.id });
  const error = await new Promise((failed) =>
    connect(url, { token: "wrong" }).session("s").subscribe({ onStatus: (_, e) => failed(e) }),
  );
  assert.equal(error.code, "unauthorized");
});
