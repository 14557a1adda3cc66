// The tabs that only show data: state, raw events, alarms and shared state.
import { badge, button, bytes, clock, code, duration, empty, fill, h, json, keyed, table } from "./dom.js";

const EVENTS = 200;

function panel(draw) {
  const nodes = h(".scroll", { tabindex: 0 }, empty("Loading…"));
  return { nodes, onSnapshot: async (snapshot) => fill(nodes, await draw(snapshot)) };
}

export const stateTab = () => panel(({ state, version }) => [h("p.quiet", `Version ${version}`), json(state)]);

export const alarmsTab = (session) =>
  panel(({ alarms }) => {
    const repeats = ({ every, cron, timezone }) => (every ? `every ${duration(every)}` : cron ? `${cron} ${timezone ?? "UTC"}` : "once");
    const cancel = ({ name }) => button("Cancel", () => session.call("cancel_alarm", { name }), ".small");
    const rows = alarms.map((alarm) => [alarm.name, clock(alarm.due), repeats(alarm), alarm.input, cancel(alarm)]);
    return rows.length ? table(["Name", "Due", "Repeats", "Input", ""], rows) : empty("No alarms are set.");
  });

export function eventsTab(session) {
  const [list, blank] = [h("div"), empty("No events are stored.")];
  let limit = EVENTS;
  let latest;
  const more = button("Show earlier events", () => ((limit += EVENTS), onSnapshot(latest)));
  more.hidden = true;

  async function onSnapshot(snapshot) {
    latest = snapshot;
    const from = Math.max(snapshot.trimmed_seq, snapshot.seq - limit);
    const events = [];
    for (let page = { more: true, cursor: from }; page.more; ) {
      page = await session.call("read_events", { after: page.cursor });
      events.push(...page.events.filter((event) => event.seq));
    }
    keyed(list, events.reverse(), (event) => `${snapshot.epoch}:${event.seq}`, (event) => {
      const gist = event.message?.role ?? event.status ?? event.entry ?? event.name ?? "";
      const summary = h("summary", h("code", `${event.seq} ${event.type} `), h("span.quiet", `${gist} · ${clock(event.time)}`));
      return h("details", summary, json(event));
    });
    blank.hidden = events.length > 0;
    more.hidden = from <= snapshot.trimmed_seq;
  }
  return { nodes: h(".scroll", { tabindex: 0 }, blank, list, more), onSnapshot };
}

export const sharedTab = (session) =>
  panel(async () => {
    const reads = ["facts", "work", "documents", "list_artifacts"].map((name) => session.call(name));
    const [facts, work, documents, { artifacts }] = await Promise.all(reads);
    const values = await Promise.all(
      Object.keys(documents.versions).slice(0, 50).map((key) => session.call("read_document", { key })),
    );
    const factRow = (fact) => [fact.subject, code(fact.value), fact.author, fact.source];
    const sections = [
      ["Contradictions", ["Subject", "Value", "Author", "Source"], facts.contradictions.flatMap((clash) => clash.facts.map(factRow))],
      ["Facts", ["Subject", "Value", "Author", "Source"], Object.values(facts.view).map(factRow)],
      ["Work", ["Item", "Status", "Holder", "Failures"], work.items.map((item) => [item.item_id, badge(item.status), item.holder, item.failures])],
      ["Documents", ["Key", "Version", "Value"], values.map(({ key, version, value }) => [key, version, code(value)])],
      ["Conflicts", ["Key", "From version", "Value"], documents.conflicts.map(({ key, version, value }) => [key, version, code(value)])],
      ["Artifacts", ["Name", "Size", "Description", ""], artifacts.map((artifact) => [
        artifact.name ?? artifact.id, bytes(artifact.size), artifact.description,
        button("Download", () => download(session, artifact), ".small"),
      ])],
    ].filter(([, , rows]) => rows.length);
    if (!sections.length) return empty("This session holds no facts, work, documents or artifacts.");
    return sections.map(([title, headings, rows]) => [h("h2", title), table(headings, rows)]);
  });

async function download(session, artifact) {
  const response = await session.client.fetch(`${session.path}/artifacts/${artifact.id}`);
  // Untyped, so that even opening the address would not run it as a page of this origin.
  const href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
  h("a", { href, download: artifact.name ?? artifact.id }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
