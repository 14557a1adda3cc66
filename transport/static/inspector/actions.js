// Buttons, dialogs and notices. A press does what the reader saw under the pointer, once.
import { h, redraw, render } from "./dom.js";
import { isOffline } from "./loading.js";
import { inWords } from "./words.js";

// About the time that a hand needs to notice that its target has changed.
const STILL_MS = 500;
const running = new Set();
let notices = [];

const OFFLINE = { code: "transport_error" };

export function inform(text, isError = false) {
  notices = [...notices.filter((other) => other.text !== text), { text, isError }].slice(-3);
  redraw();
}

export const notify = (error) => inform(inWords(error), true);

export const clearNotices = () => void (notices = []);

export function drawNotices() {
  const dismiss = (text) => () => (notices = notices.filter((other) => other.text !== text));
  return notices.map(({ text, isError }) =>
    h(".row", { key: text, "data-tone": isError ? "error" : "ok" }, h(isError ? "span.error.grow" : "span.grow", text), button("Dismiss", dismiss(text), { small: true, local: true })),
  );
}

/**
 * `about` names what it acts on. One that is `weighty` acts with no dialog, so it ignores the
 * pointer until it has stood still. One that `repeats` may be double-clicked, as a pager is.
 * Only one that is `local`, or that uses the outbox, works while the server is away.
 */
export function button(label, action, { about = "", primary, small, weighty, repeats, local, disabled } = {}) {
  disabled ||= !local && isOffline();
  const key = `${label} ${about}`;
  async function onclick(event) {
    const hasJustMoved = event.detail > 0 && event.currentTarget.ariaDisabled === "true";
    if (running.has(key) || hasJustMoved || (event.detail > 1 && !repeats)) return;
    running.add(key);
    try {
      await action();
    } catch (error) {
      notify(error);
    }
    running.delete(key);
    redraw();
  }
  const onkeydown = (event) => void (event.repeat && event.key === "Enter" && !repeats && event.preventDefault());
  const spec = `button${primary ? ".primary" : ""}${small ? ".small" : ""}`;
  return h(spec, { key, type: "button", onclick, onkeydown, disabled, "data-focus": key, "data-weighty": weighty }, label);
}

const weightyButtons = () => document.querySelectorAll("[data-weighty]");

function hasMoved(element) {
  const [before, now] = [element.place, element.getBoundingClientRect()];
  element.place = now;
  return !before || Math.abs(before.x - now.x) + Math.abs(before.y - now.y) > 4;
}

export function holdMovedButtons() {
  for (const element of [...weightyButtons()].filter(hasMoved)) {
    element.ariaDisabled = "true";
    clearTimeout(element.timer);
    element.timer = setTimeout(() => (element.ariaDisabled = null), STILL_MS);
  }
}

// What the reader moves is no surprise.
addEventListener("readerscrolled", () => weightyButtons().forEach(hasMoved));

/**
 * Resolves to what `submit` makes of the fields' texts, or to null if it was cancelled.
 * If `submit` throws, the dialog stays open and says why.
 */
export function ask(question, { confirm, fields = [], local, submit = () => true }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = confirm;
  const inputs = fields.map(({ label, initial, type = "text", optional }) =>
    h("label", label, h("input", { type, required: !optional, value: initial ?? "", autocomplete: "off" })),
  );
  return new Promise((answered) => {
    let isBusy = false;
    const close = (answer) => (answered(answer), dialog.close(), dialog.remove(), redraw());
    async function onsubmit(event) {
      event.preventDefault();
      if (isBusy) return;
      isBusy = true;
      try {
        if (!local && isOffline()) throw OFFLINE;
        close(await submit(...[...dialog.querySelectorAll("input")].map((input) => input.value)));
      } catch (error) {
        draw(inWords(error));
      }
      isBusy = false;
    }
    const onclick = (event) => void (event.detail > 1 && event.preventDefault());
    const onkeydown = (event) => void (event.repeat && event.key === "Enter" && event.preventDefault());
    const buttons = h(".row", h("button.primary", { onclick }, confirm), button("Cancel", () => close(null), { local: true }));
    const draw = (trouble) =>
      render(dialog, h("form", { onsubmit, onkeydown }, h("p", question), inputs, h(".error", { role: "alert" }, trouble), buttons));
    draw();
    dialog.onclose = () => close(null);
    dialog.showModal();
  });
}
