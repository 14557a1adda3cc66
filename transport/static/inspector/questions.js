// The cards of calls that wait for an answer, in a session or in the inbox.
import { button } from "./actions.js";
import { h, redraw } from "./dom.js";
import { outbox } from "./outbox.js";
import { dotted, json, quiet, sessionLink } from "./parts.js";
import { field, kept } from "./place.js";
import { clock, jsonOrText } from "./words.js";

// An answered card stays this long, so that no other slides under the pointer.
const LINGER_MS = 1000;

const idOf = (call) => `answer ${call.session_id} ${call.call_id}`;

/** Gives a function that draws the calls. Each needs a `session_id`. */
export function questionCards(app, origin = () => null) {
  let shown = [];
  return (calls) => {
    const open = new Map(calls.map((call) => [idOf(call), call]));
    const staying = shown.filter((call) => open.has(idOf(call)) || lingers(outbox.find(idOf(call))));
    shown = [...new Map([...staying.map((call) => [idOf(call), call]), ...open]).values()];
    shown.sort((one, other) => one.asked_at - other.asked_at || 0);
    return shown.map((call) => drawCard(app, call, origin(call)));
  };
}

function lingers(answer) {
  const left = answer && (answer.arrivedAt ?? Date.now()) + LINGER_MS - Date.now();
  if (left > 0) setTimeout(redraw, left + 10);
  return left > 0;
}

function drawCard(app, call, origin) {
  const id = idOf(call);
  const isApproval = call.kind === "approval";
  const [given, isAllowed] = [outbox.find(id), app.can(isApproval ? "approve" : "chat")];
  const disabled = Boolean(given) || !isAllowed;
  const typed = () => kept.get(id, "");
  function choice(label, done, fields, primary) {
    const answer = () => outbox.add(call.session_id, "submit", id, { call_id: call.call_id, ...fields() }, done);
    return button(label, answer, { about: id, weighty: true, primary, local: true, disabled });
  }
  const reason = () => typed().trim() || undefined;
  const choices = isApproval
    ? [choice("Approve", "Approved", () => ({ approved: true, reason: reason() }), true), choice("Deny", "Denied", () => ({ approved: false, reason: reason() }))]
    : [choice("Answer", "Answered", () => ({ result: jsonOrText(typed(), "The result") }), true), choice("Fail it", "Failed", () => ({ error: reason() ?? "The tool failed." }))];
  const label = isApproval ? "Reason (optional)" : "Result, as JSON or text";
  const needs = isApproval ? "needs approval" : "runs on the client";
  const state = given ? `${given.label}${given.arrivedAt ? "." : ", and not sent yet."}` : needs;
  const notes = dotted(origin, call.child && ["for ", sessionLink(call.child, "a sub-agent")], call.deadline && `until ${clock(call.deadline)}`, !isAllowed && "Your token cannot answer it.");
  return h("section.call.asks", { key: id, "data-anchor": id, "data-answered": Boolean(given), "aria-label": `${call.name} ${call.call_id}` },
    h("div", h("strong", call.name), " ", h("span", { role: "status" }, state)),
    notes.length > 0 && quiet(notes),
    json(call.arguments),
    h(".row", field("input.grow", id, { placeholder: label, "aria-label": label, disabled }), choices),
  );
}
