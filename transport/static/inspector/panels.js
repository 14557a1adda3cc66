// The small tabs: state, alarms and raw events.
import { ask, button } from "./actions.js";
import { h } from "./dom.js";
import { loader } from "./loading.js";
import { code, empty, json, loaded, quiet, table } from "./parts.js";
import { fold, kept, scroller } from "./place.js";
import { clock, counted, duration } from "./words.js";

const EVENTS = 200;

const panel = ({ name }, title, source, draw) => () => scroller(name(title), { role: "group", "aria-label": title }, loaded(source, draw));

export const stateTab = (context) => ({
  draw: panel(context, "State", context.facts, ({ state, version }) => [h("p.quiet", `Version ${version}`), h("pre.whole", JSON.stringify(state, null, 2))]),
});

export function alarmsTab(context) {
  const { app, session, facts } = context;
  const repeats = ({ every, cron, timezone }) => (every ? `every ${duration(every)}` : cron ? `${cron} (${timezone ?? "UTC"})` : "once");
  const cancel = (name) => ask(`Cancel the alarm ${name}?`, { confirm: "Cancel it", submit: () => session.call("cancel_alarm", { name }) });
  function does({ method, arguments: given, input, agent, failures }) {
    if (!method) return [`Sends ${agent ?? "the agent"} the message `, h("q", input)];
    return ["Calls ", h("code", method), " with ", code(given ?? {}), failures > 0 && h("span.error", ` It has failed ${counted(failures, "time")}.`)];
  }
  const row = (alarm) => [alarm.name, clock(alarm.due), repeats(alarm), does(alarm), app.can("state") && button("Cancel…", () => cancel(alarm.name), { about: alarm.name, small: true })];
  const draw = ({ alarms }) => (alarms.length ? table("Alarms", ["Name", "Due", "Repeats", "What it does", "Action"], alarms.map(row)) : empty("No alarms are set."));
  return { draw: panel(context, "Alarms", facts, draw) };
}

export function eventsTab(context) {
  const { session, name } = context;
  const stored = loader(async () => {
    const { seq, trimmed_seq, epoch } = await session.call("snapshot", { limit: 0 });
    const from = Math.max(trimmed_seq, Math.min(seq - EVENTS, kept.get(name("events from"), Infinity)));
    const known = stored.data?.epoch === epoch && stored.data.from <= from ? stored.data.events.filter((event) => event.seq > from) : [];
    const events = [...known];
    for (let page = { more: true, cursor: known.at(-1)?.seq ?? from }; page.more; ) {
      page = await session.call("read_events", { after: page.cursor });
      events.push(...page.events.filter((event) => event.seq));
    }
    // Once the reader has scrolled, new events must not push out what they are reading.
    if (kept.get(`scroll ${name("Events")}`)) kept.store(name("events from"), Math.min(from, stored.data?.from ?? from));
    return { epoch, from, events, earlier: from - trimmed_seq };
  });

  function drawEvent(event, epoch) {
    const gist = event.message?.role ?? event.status ?? event.entry ?? event.name;
    const summary = [h("code", `${event.seq} ${event.type} `), quiet(gist && `${gist} · `, clock(event.time))];
    return h("div", { key: event.seq, "data-anchor": `event ${event.seq}` }, fold(`${epoch} ${event.seq}`, summary, () => json(event)));
  }

  function draw({ epoch, from, events, earlier }) {
    const showMore = () => (kept.set(name("events from"), from - EVENTS), stored.refresh());
    return [
      events.length ? events.toReversed().map((event) => drawEvent(event, epoch)) : empty("No events are stored."),
      earlier > 0 && h("p", button("Show earlier events", showMore), " ", quiet(counted(earlier, "more event"))),
    ];
  }
  return { refresh: stored.refresh, draw: panel(context, "Events", stored, draw) };
}
