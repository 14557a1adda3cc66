// The box to type in, and the messages that have not joined the transcript yet.
import { button } from "./actions.js";
import { h } from "./dom.js";
import { newId, outbox } from "./outbox.js";
import { badge, quiet } from "./parts.js";
import { field, kept, options, scrollToEnd } from "./place.js";

const ON_BUSY = [["enqueue", "If busy, queue"], ["steer", "If busy, steer"], ["interrupt", "If busy, interrupt"], ["supersede", "If busy, supersede"], ["reject", "If busy, refuse"]];

export function drawComposer({ app, session, facts, view, name }) {
  if (!app.agents.length) return h(".composer", app.can("admin") ? "This app has no agent to send a message to." : "Your token names no agent.");
  if (!app.can("chat")) return h(".composer", "Your token cannot send messages.");
  const hasChoice = app.agents.length > 1 && view && !view.message_count && !facts.data?.run;
  function send() {
    const [input, run_id] = [kept.get(name("draft"), ""), newId()];
    if (!input.trim()) return;
    const agent = hasChoice ? kept.get(name("agent")) : undefined;
    // Whoever writes under a failure has moved on. A queued message would leave it to be retried.
    const hasMovedOn = view?.status === "failed" && !outbox.of(session.id, "execute").length;
    outbox.add(session.id, "execute", run_id, { input, run_id, agent, on_busy: hasMovedOn ? "reject" : kept.get("on busy", "enqueue") }, input);
    kept.set(name("draft"), null);
    document.querySelector(".composer textarea").value = "";
    scrollToEnd(name("chat"));
  }
  function onkeydown(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault(), send();
  }
  const rows = Math.min(6, kept.get(name("draft"), "").split("\n").length);
  return h(".composer",
    field("textarea", name("draft"), { rows, "aria-label": "Message", placeholder: "Message. Enter sends it.", onkeydown }),
    hasChoice && field("select", name("agent"), { "aria-label": "Agent", initial: app.agents[0].name }, options(app.agents.map((agent) => [agent.name]))),
    field("select", "on busy", { "aria-label": "If the session is busy", initial: "enqueue" }, options(ON_BUSY)),
    button("Send", send, { primary: true, local: true }),
  );
}

export function drawWaitingMessages({ app, session, facts, view, name }) {
  const queued = (facts.data?.annotations.queued ?? []).filter(({ id }) => view?.queued.includes(id));
  const hasArrived = ({ id }) => queued.some((each) => each.id === id) || view?.messages.slice(-50).some((message) => message.run_id === id);
  const card = (id, text, ...notes) => h(".message.user.waiting", { key: id }, h(".plain", text), h(".row", notes));

  async function withdraw(run_id) {
    if ((await session.call("abandon", { run_id })).run) throw new Error("That message has started already. Press Stop to stop it.");
  }
  function edit({ id, label }) {
    kept.set(name("draft"), [label, kept.get(name("draft"), "")].filter(Boolean).join("\n"));
    outbox.discard(id);
    document.querySelector(".composer textarea").focus();
  }
  return [
    queued.map(({ id, text, alarm }) =>
      card(id, text, badge("queued", "waiting"), alarm && quiet(`from the alarm ${alarm}`), app.can("chat") && button("Withdraw", () => withdraw(id), { about: id, small: true, weighty: true })),
    ),
    outbox.of(session.id, "execute").filter((item) => !hasArrived(item)).map((item) =>
      item.refusal
        ? card(item.id, item.label, badge("not sent", "error"), h("span.error", item.refusal), button("Edit", () => edit(item), { about: item.id, small: true, local: true }))
        : card(item.id, item.label, badge("pending", "waiting"), item.delay && quiet(`${item.delay} It will be sent in its turn.`)),
    ),
  ];
}
