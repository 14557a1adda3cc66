// What opens under a row of the waterfall: its error, input and output, or what a model was sent.
import { button } from "./actions.js";
import { forkButton } from "./checkpoints.js";
import { h } from "./dom.js";
import { loader } from "./loading.js";
import { attachments, badge, block, code, dotted, json, loaded, quiet, sessionLink } from "./parts.js";
import { fold, kept } from "./place.js";
import { factsOn } from "./timeline.js";
import { clock, counted, duration } from "./words.js";

const section = (title, ...content) => [h("h2", title), content];

export function spanDetails({ session, name }) {
  let number = null;
  const pages = () => kept.get(name(`pages sent ${number}`), 1);

  const sent = loader(async () => {
    const wanted = number;
    const whole = await session.call("_sent", { number: wanted });
    for (let count = pages(); count > 1 && whole.has_more; count--) {
      const { messages, has_more } = await session.call("_sent", { number: wanted, before: whole.messages[0].position });
      Object.assign(whole, { messages: [...messages, ...whole.messages], has_more });
    }
    return whole;
  }, () => number);

  function show(span) {
    const wanted = span?.kind === "model" ? span.facts.number : null;
    if (wanted === null || (wanted === number && !sent.error)) return;
    [number, sent.data] = [wanted, null];
    sent.refresh();
  }

  function drawSent({ record, sent_count, messages, has_more, own_messages, checkpoint_id }, again) {
    const shown = own_messages.length < record.messages_added && `the newest ${own_messages.length} are shown`;
    const summary = own_messages.length ? [`${counted(record.messages_added, "message")} from the framework`, shown] : [
      sent_count > 0 && `${counted(sent_count, "message")} of the transcript`,
      record.messages_left_out > 0 && `${record.messages_left_out} left out`,
      record.changed_ids.length > 0 && `${record.changed_ids.length} changed by middleware`,
      record.messages_added > 0 && `${record.messages_added} added by middleware or a framework, whose text is not kept`,
    ];
    return [
      record.first_token_seconds !== null && h("p.quiet", `The first token came after ${duration(record.first_token_seconds)}.`),
      section("Instructions", record.instructions ? block(record.instructions) : quiet("None.")),
      Object.keys(record.settings).length > 0 && section("Settings", h("div", code(record.settings))),
      record.tools.length > 0 && section("Tools", record.tools.map((tool) => fold(name(`tool ${tool.name}`), tool.name, () => json(tool)))),
      section("Messages sent", h("p.quiet", dotted(...summary)),
        has_more && button("Show earlier messages", () => (kept.set(name(`pages sent ${number}`), pages() + 1), sent.refresh()), { small: true }),
        messages.map((each) => drawSentMessage(each, record)),
        own_messages.map(([role, text]) => h(".sent", h("strong", role), block(text))),
      ),
      checkpoint_id !== null && h(".row.actions", forkButton(session, `call ${record.number}`, () => ({ ...again, checkpoint_id }), { label: "Fork and ask again from here", runs: true })),
    ];
  }

  function drawSentMessage({ message, is_sent }, record) {
    const cuts = record.left_out.filter((cut) => cut.message_id === message.id).map(describeCut);
    const marks = [!is_sent && "left out", record.changed_ids.includes(message.id) && "changed by middleware", ...cuts];
    return h(".sent", { key: message.id, "data-left-out": !is_sent },
      h(".row", h("strong", message.role), message.name, marks.filter(Boolean).map((mark) => badge(mark, "waiting"))),
      drawContent(message),
    );
  }

  function drawContent(message) {
    return [
      message.text && block(message.text),
      message.tool_calls.map((call) => h("div", "Calls ", h("strong", call.name), " with ", code(call.arguments))),
      message.role === "tool" && json(message.result),
      attachments(session, message),
    ];
  }

  function draw(span, now, again) {
    const { kind, error, details, facts, usage } = span;
    const spent = usage && Object.entries(usage).filter(([, count]) => count).map(([what, count]) => `${count} ${what.replace("_", " ")}`);
    const length = `${duration((span.ended_at ?? now) - span.started_at - (facts.waited ?? 0))}${span.ended_at === null ? " so far" : ""}`;
    const reasoning = details.reply?.parts.filter((part) => part.type === "reasoning").map((part) => part.text).join("");
    return h(".details",
      h("p.quiet", dotted(`Began ${clock(span.started_at)}`, (kind === "wait" || span.status !== "waiting") && length, ...(spent || []), ...factsOn({ ...span, usage: null }))),
      facts.child && h("p", sessionLink(facts.child, "Open the sub-agent's trace", "trace")),
      error && section("Error",
        h(".error.plain", error.message),
        facts.cause && h("div", "Cause: ", h("code", facts.cause)),
        error.where && h("div", "Raised at ", h("code", error.where)),
        error.traceback && block(error.traceback),
      ),
      "input" in details && section("Input", json(details.input)),
      details.changed_input && section("Arguments that middleware changed", block(details.changed_input)),
      details.input_text && section("Input", block(details.input_text)),
      details.output_text && section("Output", block(details.output_text)),
      "output" in details && section("Output", json(details.output)),
      details.result && details.result.result !== error?.message && section("Result", drawContent(details.result)),
      reasoning && section("Reasoning", block(reasoning)),
      details.reply && section("Reply", drawContent(details.reply)),
      kind === "model" && (facts.number === null ? h("p.quiet", "What it was sent is stored when it ends.") : loaded(sent, (data) => drawSent(data, again))),
    );
  }
  return { show, draw };
}

function describeCut({ what, kept }) {
  if (what === "earlier_messages") return "left out up to here, as the provider refused the history";
  if (what === "earlier_reasoning") return "reasoning left out up to here";
  return kept ? `its ${what} was cut to ${counted(kept, "character")}` : `its ${what} was left out`;
}
