// Messages, answers and signals on their way. They outlast an outage and a reload, and each
// session's are sent one at a time, in order. Each has an id, so sending it twice is harmless.
import { notify } from "./actions.js";
import { kept } from "./place.js";
import { inWords, parseExactly } from "./words.js";

const RETRY_MS = 500;
const sending = new Set();
const arrivals = new Map();
let client;

const items = () => kept.get("outbox", []);
const change = (id, edit) => kept.set("outbox", items().flatMap((item) => (item.id === id ? edit(item) : [item])));

export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(2)), (n) => n.toString(16).padStart(8, "0")).join("");

export const outbox = {
  start(given) {
    client = given;
    for (const { session } of items()) sendAll(session);
  },
  /** `label` is what the page shows of it meanwhile. */
  add(session, operation, id, args, label) {
    if (items().some((item) => item.id === id)) return;
    const isKept = kept.set("outbox", [...items(), { id, session, operation, label, args: JSON.stringify(args) }]);
    if (!isKept) notify(new Error("That is too large for this browser to keep. Do not reload until it is sent."));
    sendAll(session);
  },
  of: (session, operation) => items().filter((item) => item.session === session && item.operation === operation),
  count: () => items().filter((item) => !item.refusal).length,
  /** It also finds what has arrived since the page was loaded. */
  find: (id) => items().find((item) => item.id === id) ?? arrivals.get(id),
  discard: (id) => change(id, () => []),
};

async function sendAll(session) {
  if (sending.has(session)) return;
  sending.add(session);
  for (let item; (item = items().find((each) => each.session === session && !each.refusal)); ) await send(item);
  sending.delete(session);
}

async function send({ id, session, operation, args, label }) {
  try {
    await client.request(`${client.session(session).path}/${operation}`, parseExactly(args));
    if (operation === "submit") arrivals.set(id, { label, arrivedAt: Date.now() });
    outbox.discard(id);
  } catch (error) {
    if (error.code === "unauthorized") location.reload();
    const hasNoAnswer = error.code === "transport_error" || error.outcome_unknown || error.code === "unauthorized";
    if (hasNoAnswer || (error.retryable && error.cause !== "run_active")) {
      change(id, (item) => [{ ...item, delay: hasNoAnswer ? "The server does not answer." : inWords(error) }]);
      await new Promise((wake) => setTimeout(wake, RETRY_MS));
    } else if (operation === "execute") {
      change(id, (item) => [{ ...item, refusal: inWords(error) }]);
    } else {
      outbox.discard(id);
      notify(new Error(`“${label}” was refused in ${session}. ${inWords(error)}`));
    }
  }
}
