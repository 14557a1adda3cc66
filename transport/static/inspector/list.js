// The list of sessions. It reads the index, so it wakes nobody.
import { ask, button } from "./actions.js";
import { h } from "./dom.js";
import { filter, readFilters, readLabels, usedFilters, writeFilters } from "./filters.js";
import { loader, poll, setOnline } from "./loading.js";
import { badge, dotted, empty, labels, loaded, sessionHref } from "./parts.js";
import { field, fold, kept, options, scroller, scrollToEnd } from "./place.js";
import { ago, bytes } from "./words.js";

const PAGE = 50;
const REFRESH_MS = 1500;
const STATUSES = ["active", "paused", "failed", "interrupted", "completed", "new"];

export function listView(app) {
  const cursors = () => kept.get("list pages", [null]);
  if (readFilters()) kept.set("list pages", null);
  let isPointedAt = false;
  let shown = [];

  const page = loader(async () => {
    const query = { search: filter("search"), status: filter("status"), agent: filter("agent"), labels: readLabels(filter("labels")) };
    const answer = app.client.sessions({ ...query, after: cursors().at(-1), limit: PAGE });
    answer.then(() => setOnline("list", true), (error) => setOnline("list", !error.retryable));
    return { ...(await answer), asked: JSON.stringify([query, cursors()]) };
  }, () => [location.search, cursors()]);
  const turnTo = (path) => (kept.set("list pages", path), scrollToEnd("list"), page.refresh());
  const changed = () => (writeFilters(), turnTo([null]));
  addEventListener("popstate", () => readFilters() && turnTo([null]));
  page.refresh();
  poll(page.refresh, REFRESH_MS);

  async function startSession() {
    const fields = [{ label: "Session id", initial: `session-${Math.random().toString(36).slice(2, 7)}` }];
    const submit = async (id) => (await app.client.session(id.trim()).call("snapshot", { limit: 0 })).id;
    const id = await ask("Name the new session.", { confirm: "Open", fields, submit });
    if (id) location.hash = sessionHref(id);
  }

  /** The newest come first, but rows under the pointer keep their places. */
  function inOrder({ sessions, asked }) {
    const fresh = new Map(sessions.map((info) => [info.id, info]));
    const holds = isPointedAt && shown.asked === asked;
    const rows = holds ? [...new Map([...shown.map((info) => [info.id, info]), ...fresh]).values()].slice(0, PAGE) : sessions;
    return (shown = Object.assign([...rows], { asked }));
  }

  function drawFilters() {
    const names = usedFilters().filter((name) => name !== "search");
    return fold("list filters", names.length ? `Filtered by ${names.join(" and ")}` : "Filters", () =>
      h(".filters",
        field("select", "list status", { "aria-label": "Status", changed }, options([["", "Any status"], ...STATUSES.map((name) => [name])])),
        field("select", "list agent", { "aria-label": "Of the agent", changed }, options([["", "Any agent"], ...app.agents.map(({ name }) => [name])])),
        field("input", "list labels", { "aria-label": "Labels", placeholder: "Labels, such as owner=ada, tier=pro", changed }),
      ),
    );
  }

  function drawRows(data, selected) {
    const rows = inOrder(data);
    const isFiltered = usedFilters().length > 0;
    if (!rows.length) return empty(isFiltered ? "No session matches." : "No sessions yet.");
    // The list is one stop for Tab. The arrow keys move within it.
    const stop = rows.some((info) => info.id === selected) ? selected : rows[0].id;
    return h("ul", rows.map((info) => drawRow(info, info.id === selected, info.id === stop)));
  }

  function draw(selected) {
    const next = page.data?.next;
    const pointer = { onpointerenter: (event) => (isPointedAt = event.pointerType === "mouse"), onpointerleave: () => (isPointedAt = false) };
    return h("nav", { id: "list", "aria-label": "Sessions", onkeydown: moveByArrow },
      h(".row",
        field("input.grow", "list search", { type: "search", placeholder: "Search sessions", "aria-label": "Search sessions", changed }),
        button("New", startSession, { primary: true }),
      ),
      drawFilters(),
      scroller("list", { tabindex: null, ...pointer }, loaded(page, (data) => drawRows(data, selected))),
      (next || cursors().length > 1) && h(".row",
        button("Newer", () => turnTo(cursors().slice(0, -1)), { disabled: cursors().length === 1 }),
        h(".grow"),
        button("Older", () => turnTo([...cursors(), next]), { disabled: !next }),
      ),
    );
  }

  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea, dialog *")) return;
    event.preventDefault();
    document.querySelector("#list input").focus();
  });
  return { draw };
}

function moveByArrow(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [...event.currentTarget.querySelectorAll("[type=search], li a")];
  const target = step && stops.includes(event.target) && stops[stops.indexOf(event.target) + step];
  if (target) event.preventDefault(), target.focus();
}

function drawRow(info, isSelected, isStop) {
  const watchers = info.subscribers > 0 && `${info.subscribers} watching`;
  return h("li", { key: info.id },
    h("a", { href: sessionHref(info.id), "aria-current": isSelected && "page", tabindex: isStop ? 0 : -1 },
      h(".row", h("strong.grow", info.id), badge(info.status)),
      h(".quiet", dotted(info.agent, info.awake ? "awake" : "asleep", bytes(info.size), watchers, ago(info.updated_at))),
      h(".row.tight", labels(info.labels)),
    ),
  );
}
