// A trace's spans as a waterfall: one row each, with a bar on a shared scale of time.
import { h } from "./dom.js";
import { badge, dotted } from "./parts.js";
import { clock, duration, tokens } from "./words.js";

// The share of the time at work that one pause may take up.
const LONGEST_PAUSE = 0.25;

const ENTRIES = {
  execute: "started by a message", resume: "resumed", retry: "retried", spawn: "started by its parent",
  alarm: "started by an alarm", continue: "continued after a wait", recover: "recovered after a restart",
};
const WAITS = { approval: "approval of", client_tool: "the client's", signal: "the signal" };
const ENDINGS = {
  "cut off": "The reply reached its token limit before it was complete.",
  filtered: "The provider's content filter stopped the reply.",
  refusal: "The model refused to answer.",
};

/** `opened` gives what to show under a row, if anything. */
export function drawWaterfall(spans, now, hrefOf, opened) {
  const endOf = (span) => Math.max(span.started_at, span.ended_at ?? now);
  const { place, isSqueezed } = scaleOf(spans, endOf);
  const rows = spans.map((span) => {
    const [left, right] = [place(span.started_at), place(endOf(span))];
    const isPlain = ["ok", "completed", "running", "received"].includes(span.status);
    const bar = h(".bar", { "data-tone": isPlain ? span.kind : span.status, style: { left: `${100 * left}%`, width: `${100 * (right - left)}%` } });
    const [details, note] = [opened(span), noteOn(span)];
    return h("li", { key: span.id, "data-anchor": span.id, "data-kind": span.kind },
      h("a.span", { href: hrefOf(span), "aria-expanded": String(Boolean(details)), "data-focus": span.id },
        h(".name", { style: { paddingLeft: `${Math.min(span.depth, 5) * 0.8}rem` } }, h("span.kind", { "data-tone": span.kind }, span.kind), " ", titleOf(span)),
        h(".state", badge(span.status)),
        h(".time", lengthOf(span, now)),
        h(".track", { "aria-hidden": "true" }, bar),
        note.length > 0 && !details && h(".note", { style: { paddingLeft: `${Math.min(span.depth, 5) * 0.8}rem` } }, note),
      ),
      details,
    );
  });
  return [h("ol.waterfall", rows), isSqueezed && h("p.quiet", "Waits, and time outside these rows, are drawn shorter than they were.")];
}

export function titleOf({ kind, name, facts }) {
  if (kind !== "wait") return name;
  if (facts.for === "time") return name ? `to try ${name} again` : "in a sleep";
  return `for ${WAITS[facts.for]} ${name}`;
}

function lengthOf({ kind, status, started_at, ended_at, facts }, now) {
  started_at += facts.waited ?? 0;
  if (kind === "signal") return "";
  if (ended_at !== null) return duration(ended_at - started_at, 2);
  return status === "waiting" ? "" : duration(Math.floor(10 * (now - started_at)) / 10, 2);
}

/** What a reader should see of a span without opening it. */
export function factsOn({ kind, status, facts, usage, ended_at }) {
  return [
    ENTRIES[facts.entry],
    facts.caller && `for ${facts.caller}`,
    facts.ended_by && (facts.ended_by === "recovered" ? "lost with its process, some time before the next run began" : "replaced by a newer run"),
    facts.stop_reason && `stopped because: ${facts.stop_reason}`,
    facts.asked_by && `asked by ${facts.asked_by}`,
    facts.is_repaired && "some of the history was left out",
    facts.is_changed && "arguments changed by middleware",
    facts.pause > 0.05 && `after a pause of ${duration(facts.pause, 2)}`,
    facts.is_tried_again && "tried again",
    facts.by && `by ${facts.by}`,
    facts.reason && `because: ${facts.reason}`,
    facts.waited > 0 && `not counting ${duration(facts.waited, 2)} of waiting for answers`,
    kind === "wait" && ended_at === null && (facts.until ? `until ${clock(facts.until)}` : "with no deadline"),
    kind !== "run" && usage && tokens(usage),
    kind === "model" && ENDINGS[status] && h("span.error", ENDINGS[status]),
  ];
}

function noteOn(span) {
  const { error } = span;
  return dotted(...factsOn(span), error && h("span.error", error.message), error?.where && h("code", error.where));
}

/** A day's wait for an approval must not flatten the seconds of work around it. */
function scaleOf(spans, endOf) {
  const work = spans.filter(({ kind, status }) => !["run", "wait", "sub-agent"].includes(kind) && status !== "waiting");
  const times = [...new Set(spans.flatMap((span) => [span.started_at, endOf(span)]))].sort((a, b) => a - b);
  const pieces = times.slice(1).map((end, index) => ({
    length: end - times[index],
    isWork: end - times[index] < 1 || work.some((span) => span.started_at < end && endOf(span) > times[index]),
  }));
  const atWork = pieces.reduce((sum, { length, isWork }) => sum + (isWork ? length : 0), 0);
  const longest = Math.max(0.05, atWork * LONGEST_PAUSE);
  const reached = new Map([[times[0], 0]]);
  let total = 0;
  for (const [index, { length, isWork }] of pieces.entries()) reached.set(times[index + 1], (total += isWork ? length : Math.min(length, longest)));
  return { place: (time) => reached.get(time) / (total || 1), isSqueezed: pieces.some(({ length, isWork }) => !isWork && length > longest) };
}
