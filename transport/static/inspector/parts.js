// Small pieces that many views use.
import { button } from "./actions.js";
import { h } from "./dom.js";
import { inWords } from "./words.js";

export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text.replaceAll("_", " "));
export const empty = (...text) => h("p.empty", text);
export const quiet = (...text) => h("span.quiet", text);
export const dotted = (...pieces) => pieces.filter(Boolean).flatMap((piece, index) => (index ? [" · ", piece] : [piece]));
export const code = (value) => h("code", JSON.stringify(value));
export const block = (text) => h("pre", { tabindex: text.length > 600 || text.split("\n", 20).length === 20 ? 0 : null }, text);
export const json = (value) => block(typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const labels = (given) => Object.entries(given ?? {}).map(([name, value]) => h("span.label", `${name}=${value}`));

export const sessionHref = (id, tab = "chat", ...rest) => ["#/s", ...[id, tab, ...rest].map(encodeURIComponent)].join("/");
export const sessionLink = (id, text = id, ...place) => h("a", { href: sessionHref(id, ...place) }, text);

/** On a phone each row becomes a list, unless the table is `wide` and scrolls sideways. */
export function table(title, headings, rows, { wide = false } = {}) {
  const head = h("tr", headings.map((heading) => h("th", { scope: "col" }, heading)));
  const body = rows.map((row) => h("tr", row.map((value, index) => h("td", { "data-heading": headings[index] }, [value]))));
  const whole = h("table", { "aria-label": title }, h("thead", head), h("tbody", body));
  return wide ? h(".wide", { tabindex: 0, role: "group", "aria-label": title }, whole) : h(".stacked", whole);
}

/** For a page as the server gives it. A `count` of null means that there is more, uncounted. */
export function pager({ first, page, count }, shown, about, turnTo) {
  const range = shown ? `${first + 1} to ${first + shown}` : "None";
  const said = quiet(`${range} of ${count === null ? "many" : count.toLocaleString("en")}`);
  if (first === 0 && count === shown) return null;
  const step = (label, to, disabled) => button(label, () => turnTo(to), { about, small: true, repeats: true, disabled });
  const isLast = count !== null && first + shown >= count;
  return h(".row.pager", step("Previous", Math.max(0, first - page), first === 0), said, step("Next", first + page, isLast));
}

/** What a loader has, or why it has nothing. */
export function loaded(loader, draw) {
  if (loader.error) return h("p.error", { role: "alert" }, inWords(loader.error));
  return loader.data ? draw(loader.data) : empty("Loading…");
}

export const needsAdmin = (what) => empty(`${what} Sign in with the admin token to see it.`);

export function artifactLink(session, id, text, name = id) {
  async function onclick(event) {
    event.preventDefault();
    const response = await session.client.fetch(`${session.path}/artifacts/${encodeURIComponent(id)}`);
    // Untyped, so that even opening the address would not run it as a page of this origin.
    const href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  return h("a", { href: sessionHref(session.id, "shared"), onclick }, text);
}

/** The files of a message, and the whole of a result that was too large for it. */
export function attachments(session, message) {
  const files = message.parts.filter((part) => part.type === "file");
  const links = files.map((part) => artifactLink(session, part.artifact_id, part.name ?? part.media_type, part.name ?? undefined));
  if (message.artifact_id) links.push(artifactLink(session, message.artifact_id, "Download the whole result"));
  return links.length > 0 && h(".row", links);
}
