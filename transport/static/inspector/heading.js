// The top of a session: what it is, what it is doing or waiting for, and its controls.
import { ask, button } from "./actions.js";
import { retryButton } from "./checkpoints.js";
import { h } from "./dom.js";
import { newId, outbox } from "./outbox.js";
import { badge, dotted, labels, quiet, sessionLink } from "./parts.js";
import { clock, counted, jsonOrText } from "./words.js";

const MOST_LINES = 6;

export function drawHeading(context, tabs) {
  const { session, facts } = context;
  const snapshot = facts.data;
  const about = snapshot && dotted(snapshot.run?.agent, snapshot.cell && `cell ${snapshot.cell}`, snapshot.parent && ["child of ", sessionLink(snapshot.parent)]);
  const lines = snapshot ? [...trouble(context), ...work(context), ...waits(context), ...later(context)].filter(Boolean) : [];
  return [
    h(".heading",
      h(".title", h(".row.grow", h("h1", session.id), snapshot && [badge(snapshot.status), quiet(about), labels(snapshot.labels)]), h(".row.controls", snapshot && controls(context))),
      tabs,
    ),
    lines.length > 0 && h(".why", { tabindex: lines.length > MOST_LINES ? 0 : null }, lines),
  ];
}

function controls({ app, session, facts: { data: { status, epoch, run } } }) {
  const isLive = ["active", "paused"].includes(status);
  async function remove() {
    const question = `Delete ${session.id}, its sub-agents' sessions and its artifacts?`;
    if (await ask(question, { confirm: "Delete", submit: () => session.call("delete") })) location.hash = "#/";
  }
  // It names the turn, so that a late press cannot stop the next one.
  const stop = () => session.call("interrupt", { turn_id: run.turn_id });
  return [
    epoch && app.can("state") && button("Signal…", () => sendSignal(session, ""), { local: true }),
    epoch && app.can("admin") && button("Delete", remove),
    run && app.can("chat") && (isLive ? button("Stop", stop, { about: run.turn_id, weighty: true }) : retryButton(session, run.id, status, "heading")),
  ];
}

function sendSignal(session, initial) {
  const fields = [{ label: "Name", initial }, { label: "Data, as JSON or text (optional)", optional: true }];
  function submit(name, text) {
    const [signal_id, data] = [newId(), text.trim() ? jsonOrText(text, "The data") : null];
    if (!name.trim()) throw new Error("A signal needs a name.");
    outbox.add(session.id, "signal", signal_id, { name: name.trim(), data, signal_id }, name.trim());
  }
  return ask("A workflow reads a signal with ctx.wait_for(name).", { confirm: "Send", fields, local: true, submit });
}

const line = (...content) => h("div", content);
const until = (time) => (time ? `, until ${clock(time)}` : ", with no deadline");

function trouble({ app, session, facts: { data: { status, run } } }) {
  if (status !== "failed" || !run?.error) return [];
  return [line(h("span.error", `Failed: ${run.error.message}`), " ", app.can("admin") && sessionLink(session.id, "See the trace", "trace", run.turn_id))];
}

function work({ facts, doing }) {
  if (facts.data.status !== "active" || !doing.data) return [];
  const retried = doing.data.models.filter(({ failures }) => failures.length);
  return [
    ...retried.map(({ name, failures }) => line(`The model ${name} has failed ${counted(failures.length, "time")}, and is being tried again: `, h("span.error", failures.at(-1).message))),
    doing.data.steps.length > 0 && line(`Running the step ${doing.data.steps.join(", ")}.`),
  ];
}

function waits({ app, session, tab, facts: { data: { pending, waits, annotations } } }) {
  const need = (call) => (call.kind === "approval" ? "approval of" : "the client to run");
  const send = (name) => app.can("state") && button("Send it", () => sendSignal(session, name), { about: name, small: true, local: true });
  const says = {
    time: (wait) => (wait.name ? `Tries the step ${wait.name} again at ${clock(wait.until)}.` : `Sleeps until ${clock(wait.until)}.`),
    signal: (wait) => [`Waits for the signal “${wait.name}”${until(wait.until)}. `, send(wait.name)],
    child: (wait) => ["Waits for the sub-agent ", annotations.children[wait.call_id] ? sessionLink(annotations.children[wait.call_id], wait.name) : wait.name, "."],
  };
  return [
    // The chat has a card for each.
    ...(tab === "chat" ? [] : pending).map((call) => line(`Waits for ${need(call)} ${call.name}${until(call.deadline)}. `, sessionLink(session.id, "Answer it"))),
    ...waits.filter((wait) => says[wait.kind]).map((wait) => line(says[wait.kind](wait))),
  ];
}

function later({ session, facts: { data: { queued, alarms, annotations } } }) {
  const unread = Object.entries(annotations.unread_signals).map(([name, count]) => `“${name}”${count > 1 ? ` (${count})` : ""}`);
  return [
    unread.length > 0 && line(`Signals that no run has read: ${unread.join(", ")}.`),
    ...outbox.of(session.id, "signal").map(({ label }) => line(`The signal “${label}” is not sent yet.`)),
    queued.length > 0 && line(`${counted(queued.length, "message")} queued, to start when this turn ends.`),
    alarms.length > 0 && line(`Wakes at ${clock(alarms[0].due)} for the alarm ${alarms[0].name}.`),
  ];
}
