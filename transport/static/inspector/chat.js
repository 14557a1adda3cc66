// The transcript, the calls that wait for an answer, and the box to type in.
import { checkpointButtons } from "./checkpoints.js";
import { alertUser, badge, button, code, empty, fill, h, json, keyed, sessionLink } from "./dom.js";
import { markdown } from "./markdown.js";

const PAGE = 200;

export function chatTab(session, app) {
  const [stored, preview, asking] = [h("div"), h(".message.assistant.preview"), h("div")];
  const blank = empty("Loading…");
  const more = h("p.message", { hidden: true }, button("Load earlier messages", loadEarlier));
  const scroller = h(".scroll", { role: "log", tabindex: 0, "aria-label": "Messages" }, blank, more, stored, preview, asking);
  const form = composer(session, app);
  const children = new Map();
  let view;
  let earlier = [];
  let shownLimit = PAGE;
  let drawn = [];
  let frame = 0;

  const shown = () => [...earlier, ...view.messages].slice(-shownLimit);

  async function loadEarlier() {
    const { messages } = await session.call("messages", { before: shown()[0].id, limit: PAGE });
    const first = (earlier[0] ?? view.messages[0])?.id;
    const known = new Set([...earlier, ...view.messages].map((message) => message.id));
    if (first) earlier = [...messages.filter((message) => !known.has(message.id)), ...earlier];
    const fromBottom = scroller.scrollHeight - scroller.scrollTop;
    shownLimit += PAGE;
    draw();
    scroller.scrollTop = scroller.scrollHeight - fromBottom;
  }

  function draw() {
    frame = 0;
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    const inputs = [view.messages, earlier, shownLimit, children.size];
    // A delta changes only the preview, so a long transcript costs it nothing.
    if (inputs.some((input, index) => input !== drawn[index])) drawMessages();
    drawn = inputs;
    fill(preview, view.preview && written(view.preview.reasoning, view.preview.text));
    keyed(asking, view.pending, (call) => call.call_id, (call) => question(session, call));
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }

  function drawMessages() {
    const messages = shown();
    const results = new Map(messages.filter((m) => m.role === "tool").map((m) => [m.call_id, m]));
    const made = new Set(messages.flatMap((m) => m.tool_calls.map((call) => call.id)));
    const keyOf = (m) => m.id + m.tool_calls.map(({ id }) => [results.has(id), children.has(id)]);
    const own = messages.filter((message) => !made.has(message.call_id));
    keyed(stored, own, keyOf, (message) => drawMessage(session, message, results, children));
    more.hidden = messages.length >= view.message_count;
    blank.hidden = view.message_count > 0;
    blank.textContent = "Nothing here yet. Send a message to start.";
  }

  let linksLoaded = false;
  return {
    nodes: [scroller, form],
    onView(latest, events) {
      view = latest;
      if (events.some((event) => event.type === "reset" || event.type === "rewound")) {
        earlier = [];
        // The rewind went back past all that this page holds.
        if (view.message_count && events.some((event) => event.type === "rewound") && view.messages.length <= 1) {
          session.call("messages").then(({ messages }) => {
            const known = new Set(view.messages.map((message) => message.id));
            earlier = messages.filter((message) => !known.has(message.id));
            draw();
          }, alertUser);
        }
      }
      for (const event of events) if (event.type === "child_started") children.set(event.call_id, event.child);
      frame ||= requestAnimationFrame(draw);
    },
    async onSnapshot(snapshot) {
      if (app.agents.length > 1) form.querySelector("select").hidden = Boolean(snapshot.epoch && snapshot.message_count);
      if (linksLoaded) return;
      linksLoaded = true;
      const { events } = await session.call("read_events", { after: Math.max(0, snapshot.seq - 500) });
      for (const event of events) if (event.type === "child_started") children.set(event.call_id, event.child);
      if (view) draw();
    },
  };
}

function written(reasoning, text) {
  return [reasoning && h("details.quiet", h("summary", "Reasoning"), h(".plain", reasoning)), markdown(text)];
}

function drawMessage(session, message, results, children) {
  const root = h(`article.message.${message.role}`);
  if (message.role === "tool") return fill(root, drawCall({ name: message.name }, message));
  if (message.role === "assistant") {
    const reasoning = message.parts.filter((part) => part.type === "reasoning").map((part) => part.text);
    const calls = message.tool_calls.map((call) => drawCall(call, results.get(call.id), children.get(call.id)));
    return fill(root, written(reasoning.join(""), message.text), message.interrupted && badge("interrupted"), calls);
  }
  async function locate() {
    const { checkpoint_after } = await session.call("find_message", { message_id: message.id });
    if (checkpoint_after === null) throw new Error("This message has no checkpoint. See the timeline.");
    return checkpoint_after;
  }
  const files = message.parts.filter((part) => part.type === "file").map((part) => badge(part.name ?? part.media_type));
  const buttons = message.role === "user" && checkpointButtons(session, locate);
  return fill(root, h(".row", h(".plain.grow", message.text), files, buttons));
}

function drawCall(call, result, child) {
  const given = "arguments" in call && code(call.arguments);
  const link = child && sessionLink(child, "Open the sub-agent");
  const status = result ? badge(result.outcome) : badge("waiting");
  return h(".call", h(".row", h("strong", call.name), h("span.grow", given), link, status), result && json(result.result));
}

function question(session, call) {
  const answer = (fields) => session.submit(call.call_id, fields);
  const isApproval = call.kind === "approval";
  const label = isApproval ? "Reason (optional)" : "Result, as JSON or text";
  const input = h("input.grow", { placeholder: label, "aria-label": label });
  const decide = (approved) => () => answer({ approved, reason: input.value || undefined });
  const buttons = isApproval
    ? [button("Approve", decide(true), ".primary"), button("Deny", decide(false))]
    : [
        button("Answer", () => answer({ result: jsonOrText(input.value) }), ".primary"),
        button("Fail it", () => answer({ error: input.value || "The tool failed." })),
      ];
  const title = [h("strong", call.name), isApproval ? " needs approval" : " runs on the client"];
  const asker = call.child && [", for ", sessionLink(call.child)];
  return h(".message", h(".call.asks", title, asker, json(call.arguments), h(".row", input, buttons)));
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function composer(session, app) {
  const box = h("textarea", {
    rows: 1, "aria-label": "Message", placeholder: "Message. Enter sends; Shift+Enter makes a new line.",
    onkeydown(event) {
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault(), send();
    },
  });
  const agent = h("select", { "aria-label": "Agent", hidden: true }, app.agents.map(({ name }) => h("option", name)));
  const busy = [["enqueue", "If busy, queue"], ["steer", "If busy, steer"], ["interrupt", "If busy, interrupt"], ["supersede", "If busy, supersede"], ["reject", "If busy, reject"]];
  const onBusy = h("select", { "aria-label": "If the session is busy" }, busy.map(([value, label]) => h("option", { value }, label)));
  async function send() {
    const text = box.value;
    if (!text.trim()) return;
    box.value = "";
    try {
      await session.send(text, { on_busy: onBusy.value, agent: agent.hidden ? undefined : agent.value });
    } catch (error) {
      box.value = [text, box.value].filter(Boolean).join("\n");
      alertUser(error);
    }
  }
  if (!app.agents.length) return h(".composer", "This app has no agent to send a message to.");
  return h(".composer", box, agent, onBusy, button("Send", send, ".primary"));
}
