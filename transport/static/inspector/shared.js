// A session's facts, work, locks, documents and artifacts, a page of each at a time.
import { h } from "./dom.js";
import { loader } from "./loading.js";
import { artifactLink, badge, code, empty, loaded, pager, sessionLink, table } from "./parts.js";
import { kept, scroller } from "./place.js";
import { bytes, clock } from "./words.js";

export function sharedTab({ session, name }) {
  /** A run writes under its id, which says nothing to a person. */
  function who(author, agents, { run_id, session_id, agent } = {}) {
    if (run_id && agent) return [author !== run_id && `${author}, through `, `the agent ${agent} in `, sessionLink(session_id, session_id, "trace", run_id)];
    return Object.hasOwn(agents, author ?? "") ? ["the agent ", sessionLink(session.id, agents[author], "trace", author)] : author;
  }
  const fact = (row, agents) => [row.subject, code(row.value), who(row.author, agents, row), row.source];
  const kinds = {
    contradictions: ["Contradictions", ["Subject", "Value", "Written by", "Source"], fact],
    facts: ["Facts", ["Subject", "Value", "Written by", "Source"], fact],
    locks: ["Held locks", ["Resource", "Held by", "Until"], (row, agents) => [row.resource, who(row.holder, agents), clock(row.expires_at)]],
    work: ["Work", ["Item", "Status", "Payload", "Held by", "Failures", "Last error, or result"], (row, agents) => [
      row.item_id, badge(row.status), row.payload !== null && code(row.payload), who(row.holder, agents), `${row.failures} of ${row.max_attempts}`,
      row.status === "done" ? code(row.result) : row.error && h("span.error", row.error),
    ]],
    documents: ["Documents", ["Key", "Version", "Value", "Written by"], (row, agents) => [row.key, row.version, code(row.value), who(row.author, agents)]],
    conflicts: ["Conflicts", ["Key", "From version", "Value", "Written by", "Reason"], (row, agents) => [row.key, row.version, code(row.value), who(row.author, agents), row.reason]],
    artifacts: ["Artifacts", ["Name", "Size", "Description"], (row) => [artifactLink(session, row.id, row.name ?? row.id, row.name ?? row.id), bytes(row.size), row.description]],
  };
  const pages = loader(() =>
    Promise.all(Object.keys(kinds).map(async (kind) => ({ kind, ...(await session.call("_shared", { kind, first: kept.get(name(kind), 0) })) }))),
    () => Object.keys(kinds).map((kind) => kept.get(name(kind))),
  );

  function drawPage(page) {
    const [title, headings, cells] = kinds[page.kind];
    const turnTo = (first) => (kept.set(name(page.kind), first), pages.refresh());
    return h("section", { key: title, "data-anchor": title, "aria-label": title },
      h("h2", `${title} (${page.count.toLocaleString("en")})`),
      pager(page, page.rows.length, title, turnTo),
      table(title, headings, page.rows.map((row) => cells(row, page.agents))),
    );
  }

  function drawAll(all) {
    const filled = all.filter(({ count }) => count);
    return filled.length ? filled.map(drawPage) : empty("This session holds no facts, work, locks, documents or artifacts.");
  }

  // A lock is renewed, and runs out, with no event.
  const hasLocks = () => pages.data?.some(({ kind, count }) => kind === "locks" && count);
  let ticks = 0;
  return {
    refresh: pages.refresh,
    tick: () => ++ticks % 2 === 0 && hasLocks() && pages.refresh(),
    draw: () => scroller(name("shared"), { role: "group", "aria-label": "Shared state" }, loaded(pages, drawAll)),
  };
}
