// Everything on the page is built here from nodes and text. Nothing is ever parsed as HTML.

export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const given = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(given)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(9).filter((child) => child || child === 0));
  return element;
}

/** Show `items` in `parent`, keeping the nodes whose key is unchanged, and so the focus in them. */
export function keyed(parent, items, keyOf, draw) {
  const old = new Map([...parent.children].map((node) => [node.key, node]));
  const nodes = items.map((item) => old.get(keyOf(item)) ?? Object.assign(draw(item), { key: keyOf(item) }));
  const kept = new Set(nodes);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
  return nodes;
}

export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);
export const empty = (text) => h("p.empty", text);
export const json = (value) => h("pre", typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const code = (value) => h("code", JSON.stringify(value));
export const sessionHref = (id, tab = "chat") => `#/s/${encodeURIComponent(id)}/${tab}`;
export const sessionLink = (id, text = id) => h("a", { href: sessionHref(id) }, text);

export function table(headings, rows) {
  const cells = (tag, values) => h("tr", values.map((value) => h(tag, [value])));
  return h("table", h("thead", cells("th", headings)), h("tbody", rows.map((row) => cells("td", row))));
}

export function alertUser(error) {
  const dismiss = () => notice.remove();
  const notice = h(".row", h("span.error.grow", error.message), button("Dismiss", dismiss, ".small"));
  document.getElementById("alerts").append(notice);
  setTimeout(dismiss, 15_000);
}

/** A button that cannot be pressed twice while its action runs, and that reports a failure. */
export function button(label, action, classes = "") {
  let running = false;
  async function onclick() {
    if (running) return;
    running = true;
    await Promise.resolve().then(action).catch(alertUser);
    running = false;
  }
  return h(`button${classes}`, { type: "button", onclick }, label);
}

/** Resolves to what was typed, to "" if there is no `field`, or to null if it was cancelled. */
export function ask(question, { confirm, field, value = "", type = "text" }) {
  const input = field && h("input", { "aria-label": field, placeholder: field, required: true, value, type });
  return new Promise((answered) => {
    const close = (answer) => (dialog.remove(), answered(answer));
    const onsubmit = (event) => (event.preventDefault(), close(input ? input.value : ""));
    const buttons = h(".row", h("button.primary", confirm), button("Cancel", () => close(null)));
    const form = h("form", { onsubmit }, h("div", question), input, buttons);
    const dialog = h("dialog", { onclose: () => close(null), "aria-label": confirm }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}

/** Run `work` now, and once more afterwards if it was asked for again meanwhile. */
export function coalesced(work, pause = 150) {
  let running = false;
  let again = false;
  return async function run() {
    again = running;
    if (running) return;
    running = true;
    // An outage has its own notice, and reconnecting asks again.
    await work().catch((error) => error.code === "transport_error" || alertUser(error));
    await new Promise((wake) => setTimeout(wake, pause));
    running = false;
    if (again) run();
  };
}

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1], ["ms", 0.001]];
  const [name, size] = units.find(([, size]) => seconds >= size) ?? units.at(-1);
  return `${Number((seconds / size).toFixed(name === "s" && seconds < 10 ? 1 : 0))} ${name}`;
}

export const ago = (time) => (Date.now() / 1000 - time < 10 ? "just now" : `${duration(Date.now() / 1000 - time)} ago`);
export const clock = (time) => new Date(time * 1000).toLocaleString();
export const bytes = (size) => (size < 1e6 ? `${Math.ceil(size / 1e3)} kB` : `${(size / 1e6).toFixed(1)} MB`);
