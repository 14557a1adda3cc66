// The list of sessions. It reads the index, so it wakes nobody.
import { ago, ask, badge, button, bytes, fill, h, keyed, sessionHref } from "./dom.js";

const PAGE = 50;
const REFRESH_MS = 1500;

export function showList(root, app) {
  let pages = [null];
  let next = null;
  let selected = null;
  let asked = 0;

  const turnTo = (path) => ((pages = path), (rows.scrollTop = 0), refresh());
  const search = h("input.grow", {
    type: "search", placeholder: "Search sessions", "aria-label": "Search sessions",
    oninput: () => turnTo([null]),
  });
  const rows = h("ul");
  const notice = h("p.empty", "Loading…");
  const newer = button("Newer", () => turnTo(pages.slice(0, -1)));
  const older = button("Older", () => turnTo([...pages, next]));
  const pager = h(".row", { hidden: true }, newer, h(".grow"), older);
  fill(root, h(".row", search, button("New", startSession, ".primary")), notice, rows, pager);

  async function startSession() {
    const value = `session-${Math.random().toString(36).slice(2, 7)}`;
    const id = await ask("Name the new session.", { confirm: "Open", field: "Session id", value });
    if (id) location.hash = sessionHref(id);
  }

  async function refresh() {
    const ticket = ++asked;
    try {
      const page = await app.client.sessions({ search: search.value.trim(), after: pages.at(-1), limit: PAGE });
      if (ticket === asked) draw(page);
      app.setOnline("list", true);
    } catch (error) {
      if (error.retryable) return app.setOnline("list", false);
      if (error.code === "unauthorized") return location.reload();
      notice.hidden = false;
      fill(notice, h("span.error", error.message));
    }
  }

  function draw(page) {
    next = page.next;
    const focused = rows.contains(document.activeElement) && document.activeElement;
    const items = keyed(rows, page.sessions, (info) => info.id, (info) => h("li", h("a", { href: sessionHref(info.id) })));
    page.sessions.forEach((info, index) => describe(items[index].firstChild, info));
    if (focused) focused.focus({ preventScroll: true });
    notice.hidden = items.length > 0;
    notice.textContent = search.value ? "No session matches." : "No sessions yet.";
    newer.disabled = pages.length === 1;
    older.disabled = !next;
    pager.hidden = newer.disabled && older.disabled;
    mark();
  }

  function mark() {
    for (const item of rows.children) item.firstChild.ariaCurrent = item.key === selected ? "page" : null;
  }

  root.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const stops = [search, ...rows.querySelectorAll("a")];
    const target = step && stops[stops.indexOf(event.target) + step];
    if (target) event.preventDefault(), target.focus();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, textarea")) event.preventDefault(), search.focus();
  });
  (async function poll() {
    if (!document.hidden) await refresh();
    setTimeout(poll, REFRESH_MS);
  })();
  return { select: (id) => ((selected = id), mark()) };
}

function describe(link, info) {
  const watchers = info.subscribers && `${info.subscribers} watching`;
  const facts = [info.awake ? "awake" : "asleep", bytes(info.size), watchers, ago(info.updated_at)];
  const line = facts.filter(Boolean).join(" · ");
  // Redrawing under the pointer would swallow a click.
  if (link.shown === info.status + line) return;
  link.shown = info.status + line;
  fill(link, h(".row", h("strong.grow", { title: info.id }, info.id), badge(info.status)), h(".quiet", line));
}
