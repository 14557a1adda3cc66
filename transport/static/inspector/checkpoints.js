// Going again: a retry, a rewind, or a fork.
import { ask, button, inform } from "./actions.js";
import { sessionHref } from "./parts.js";
import { counted } from "./words.js";

export function retryButton(session, run_id, status, where) {
  const [label, operation] = { failed: ["Retry", "retry"], interrupted: ["Resume", "resume"] }[status] ?? [];
  // It names the run, so that a late press cannot start a newer turn again.
  return label && button(label, () => session.call(operation, { expect: { run_id } }), { about: `${where} ${run_id}`, weighty: true });
}

const TABLES = " The cell's tables stay as they are now, with all that has been written to them.";

const theQueue = ({ length }, verb) => (length ? ` ${counted(length, "message")} ${verb} in the queue, to run after the new turn.` : "");

// `locate` gives a `checkpoint_id`, and the `agent` and `context` to run with, where it knows them.

export function rewindButton(session, about, locate) {
  async function rewind() {
    const [start, { status, run, cell, queued }] = await Promise.all([locate(), session.call("snapshot", { limit: 0 })]);
    const isLive = ["active", "paused"].includes(status);
    const question = `${isLive ? "Stop the current turn, drop" : "Drop"} the later messages, put the state back, and run again from here? Tools will run again.${cell ? TABLES : ""}${theQueue(queued, "will stay")}`;
    // In one request, so that nothing which is queued can start in between.
    const submit = () => session.call("resume", { ...start, on_busy: "interrupt", expect: { run_id: run?.id ?? null } });
    if ((await ask(question, { confirm: "Rewind", submit })) && queued.length) inform(`Rewound.${theQueue(queued, "stayed")}`);
  }
  return button("Rewind", rewind, { about, small: true });
}

/** One that `runs` starts a turn in the copy, and shows its trace. */
export function forkButton(session, about, locate, { label = "Fork", runs = false } = {}) {
  async function fork() {
    const [start, { cell }] = await Promise.all([locate(), session.call("snapshot", { limit: 0 })]);
    const fields = [{ label: "Session id", initial: `${session.id.replace(/(-fork-\w+)$|[~/].*/, "")}-fork-${Math.random().toString(36).slice(2, 6)}` }];
    const question = `Copy the session up to here into a new one${runs ? ", and run it there. Tools will run again" : ""}.${cell ? TABLES : ""}${runs ? whatItLacks(start) : ""}`;
    const submit = (to) => session.call("fork", { to: to.trim(), checkpoint_id: start.checkpoint_id });
    const forked = await ask(question, { confirm: "Fork", fields, submit });
    if (!forked) return;
    location.hash = sessionHref(forked.id, runs ? "trace" : "chat");
    if (!runs) return;
    const copy = session.client.session(forked.id);
    const { checkpoints } = await copy.call("checkpoints", { limit: 1 });
    await copy.call("resume", { ...start, checkpoint_id: checkpoints[0].id });
  }
  return button(label, fork, { about, small: !runs });
}

const whatItLacks = ({ context }) => ` It runs with no caller's claims${context == null ? " and no context" : ", and with the same context"}.`;
