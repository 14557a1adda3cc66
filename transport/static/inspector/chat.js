// The transcript, with the calls that wait for an answer below it.
import { button } from "./actions.js";
import { forkButton, rewindButton } from "./checkpoints.js";
import { drawComposer, drawWaitingMessages } from "./composer.js";
import { h, remembering } from "./dom.js";
import { isOffline } from "./loading.js";
import { markdown, markdownOf } from "./markdown.js";
import { attachments, badge, code, empty, json, quiet, sessionLink } from "./parts.js";
import { fold, kept, scroller } from "./place.js";
import { questionCards } from "./questions.js";
import { counted } from "./words.js";

const NO_ANNOTATIONS = { children: {}, failures: {}, stages: {}, dropped_messages: 0 };
const STAGES = { started: "running", delegated: "running", asking: "waiting", approved: "approved", planned: "planned" };
const ENDINGS = { length: "cut off at the token limit", filtered: "filtered by the provider", refusal: "refused by the model" };

export function chatTab(context) {
  const { app, session, facts, name } = context;
  const cards = questionCards(app);
  const remember = remembering();
  const annotations = () => facts.data?.annotations ?? NO_ANNOTATIONS;
  const traceLink = (text, ...place) => app.can("admin") && place[0] && sessionLink(session.id, text, "trace", ...place);

  function written(id, reasoning, text) {
    return [
      reasoning && h(".quiet", fold(`${id} reasoning`, "Reasoning", () => h(".plain", reasoning))),
      text && (kept.get(`${id} raw`) ? h(".plain.raw", text) : markdown(id, text)),
    ];
  }

  function drawReply(message, results) {
    const reasoning = message.parts.filter((part) => part.type === "reasoning").map((part) => part.text).join("");
    const isRaw = kept.get(`${message.id} raw`);
    const raw = button(isRaw ? "Formatted" : "Raw", () => kept.set(`${message.id} raw`, !isRaw || null), { about: message.id, small: true, repeats: true, local: true });
    const ending = message.interrupted ? badge("interrupted") : ENDINGS[message.finish_reason] && badge(ENDINGS[message.finish_reason], "error");
    return [
      written(message.id, reasoning, message.text),
      message.tool_calls.map((call) => drawCall(call, results.get(call.id), message.run_id)),
      (message.text || ending) && h(".row.aside", ending, message.text && raw),
    ];
  }

  function drawCall(call, result, runId) {
    const child = annotations().children[call.id];
    const status = result ? result.outcome : (STAGES[annotations().stages[call.id]] ?? "running");
    return h(".call", { key: call.id },
      h(".row", h("strong", call.name), badge(status), h(".grow"), child && sessionLink(child, "Open the sub-agent"), traceLink("Details", runId, `call-${call.id}`)),
      "arguments" in call && code(call.arguments),
      result && [json(result.result), attachments(session, result)],
    );
  }

  function drawInput(message) {
    async function locate() {
      const { checkpoint_after } = await session.call("find_message", { message_id: message.id });
      const turn = message.run_id && (await session.call("read_turn", { turn_id: message.run_id }));
      if (checkpoint_after !== null) return { checkpoint_id: checkpoint_after, agent: turn?.run.agent };
      throw new Error("The session has no checkpoint at this message, as when several were sent at once. Use a later message.");
    }
    const actions = message.role === "user" && [
      traceLink("Trace", message.run_id),
      app.can("chat") && rewindButton(session, message.id, locate),
      app.can("admin") && forkButton(session, message.id, locate),
    ];
    return [h(".plain", message.text), attachments(session, message), h(".row.aside", message.role === "system" ? badge("system") : actions)];
  }

  function drawMessage(message, results) {
    const { id, role, tool_calls: calls } = message;
    const ofCalls = calls.flatMap((call) => [results.get(call.id), annotations().children[call.id], annotations().stages[call.id]]);
    const inputs = [isOffline(), markdownOf(id), kept.get(`${id} raw`), kept.get(`fold ${id} reasoning`), annotations().children[message.call_id], ...ofCalls];
    // A delta changes only the preview, so a long transcript costs it little.
    return remember(message, inputs, () => {
      const orphan = role === "tool" && drawCall({ id: message.call_id, name: message.name }, message, message.run_id);
      return h(`article.message.${role}`, { key: id, "data-anchor": id }, orphan || (role === "assistant" ? drawReply(message, results) : drawInput(message)));
    });
  }

  function drawFailure({ id }) {
    const failure = annotations().failures[id];
    return failure && h(".message.failure", { key: `${id} failure` }, h("span.error", `This turn failed: ${failure.error.message}`), " ", traceLink("See why", failure.turn_id));
  }

  function drawTranscript({ messages, message_count, preview }) {
    const results = new Map(messages.filter((message) => message.role === "tool").map((message) => [message.call_id, message]));
    const made = new Set(messages.flatMap((message) => message.tool_calls.map((call) => call.id)));
    const dropped = annotations().dropped_messages;
    const earlier = message_count - dropped - messages.length;
    return [
      earlier > 0 && h("p.message", button("Load earlier messages", context.showEarlier), " ", quiet(`${counted(earlier, "more message")}`)),
      earlier <= 0 && dropped > 0 && h("p.message.quiet", `Retention has dropped ${counted(dropped, "earlier message")}.`),
      messages.map((message) => [!made.has(message.call_id) && drawMessage(message, results), drawFailure(message)]),
      h(".message.assistant.preview", preview && written(preview.message_id, preview.reasoning, preview.text)),
      !message_count && drawBlank(),
    ];
  }

  function drawBlank() {
    if (!facts.data || facts.data.epoch) return empty("No messages yet.");
    if (!session.id.includes("~")) return empty("No session has this id yet, or it was deleted. Send a message to start it.");
    const parent = session.id.split("~")[0];
    return empty("This sub-agent's session has been deleted, or has not started yet. Its result is in ", sessionLink(parent), ".");
  }

  function draw() {
    const { view } = context;
    const asking = cards((view?.pending ?? []).map((call) => ({ ...call, session_id: session.id })));
    const isGone = facts.data && !facts.data.epoch && session.id.includes("~");
    return [
      scroller(name("chat"), { follows: true, role: "log", "aria-label": "Messages" }, view ? drawTranscript(view) : empty(isOffline() ? "The server does not answer." : "Loading…"), drawWaitingMessages(context)),
      asking.length > 0 && h(".dock", scroller(name("questions"), { role: "group", "aria-label": "Waiting calls" }, h(".column", asking))),
      !isGone && drawComposer(context),
    ];
  }
  return { draw };
}
