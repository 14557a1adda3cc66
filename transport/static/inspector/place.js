// The reader's place: what is typed, unfolded, focused and scrolled to. It outlasts a reload.
import { h, redraw } from "./dom.js";

const NEAR_THE_END = 40;
const values = new Map();

export const kept = {
  get(name, otherwise) {
    if (!values.has(name)) values.set(name, JSON.parse(sessionStorage.getItem(`kept ${name}`)));
    return values.get(name) ?? otherwise;
  },
  /** It gives false if the browser has no room, and the value will last only until a reload. */
  store(name, value) {
    values.set(name, value);
    try {
      value == null ? sessionStorage.removeItem(`kept ${name}`) : sessionStorage.setItem(`kept ${name}`, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
  forgetAll() {
    values.clear();
    for (const key of Object.keys(sessionStorage)) if (key.startsWith("kept ")) sessionStorage.removeItem(key);
  },
  set: (name, value) => (redraw(), kept.store(name, value)),
};

/** An input, a textarea or a select, whose value is `kept.get(name)`. */
export function field(spec, name, { initial = "", changed, ...attributes }, ...children) {
  const oninput = ({ target }) => (kept.set(name, target.value), changed?.());
  return h(spec, { key: name, "data-focus": name, value: kept.get(name, initial), oninput, ...attributes }, children);
}

export const options = (pairs) => pairs.map(([value, label = value]) => h("option", { value }, label));

/** `content` is called only while it is open. */
export function fold(name, summary, content) {
  const open = kept.get(`fold ${name}`, false);
  const onclick = (event) => (event.preventDefault(), kept.set(`fold ${name}`, !open || null));
  return h("details", { key: name, open }, h("summary", { onclick, "data-focus": name }, summary), open && content());
}

/** It keeps the topmost element with a `data-anchor` still. One that `follows` starts at its end. */
export function scroller(name, { follows = false, ...attributes }, ...children) {
  const marks = { key: name, tabindex: 0, "data-scroll": name, "data-focus": name, "data-follows": follows };
  return h(".scroll", { ...marks, onscroll: noteScroll, ...attributes }, children);
}

export const scrollToEnd = (name) => kept.set(`scroll ${name}`, null);

const anchorsIn = (box) => [...box.querySelectorAll("[data-anchor]")];
const offsetIn = (box, element) => element.getBoundingClientRect().top - box.getBoundingClientRect().top;

function noteScroll({ target: box }) {
  if (Math.abs(box.scrollTop - box.settledAt) < 1) return;
  box.settledAt = box.scrollTop;
  const isAtRest = "follows" in box.dataset ? box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END : box.scrollTop === 0;
  const anchors = anchorsIn(box);
  const anchor = anchors.findLast((each) => offsetIn(box, each) <= 0) ?? anchors[0];
  const place = { top: box.scrollTop, anchor: anchor?.dataset.anchor, offset: anchor && offsetIn(box, anchor) };
  kept.store(`scroll ${box.dataset.scroll}`, isAtRest ? null : place);
  box.dispatchEvent(new Event("readerscrolled", { bubbles: true }));
}

function restoreScroll(box) {
  const place = kept.get(`scroll ${box.dataset.scroll}`);
  const anchor = place && anchorsIn(box).find((each) => each.dataset.anchor === place.anchor);
  const rest = "follows" in box.dataset ? box.scrollHeight : 0;
  const top = anchor ? box.scrollTop + offsetIn(box, anchor) - place.offset : (place?.top ?? rest);
  if (Math.abs(top - box.scrollTop) >= 1) box.scrollTop = top;
  box.settledAt = box.scrollTop;
}

const nameOf = (element) => element.dataset?.focus ?? element.getAttribute?.("href");
let focusOwed = kept.get("focus");
let sought = null;

addEventListener("focusin", ({ target }) => ((focusOwed = null), kept.store("focus", nameOf(target))));
addEventListener("resize", redraw);

/** Bring the element with this `data-anchor` into view, as soon as it is there. */
export const seek = (anchor) => void (sought = anchor);

export function restorePlace() {
  document.querySelectorAll("[data-scroll]").forEach(restoreScroll);
  const found = sought && anchorsIn(document).find((each) => each.dataset.anchor === sought);
  if (found) {
    sought = null;
    const box = found.closest("[data-scroll]");
    if (offsetIn(box, found) < 0 || offsetIn(box, found) > box.clientHeight - 120) box.scrollTop += offsetIn(box, found) - 40;
    noteScroll({ target: box });
  }
  if (!focusOwed) return;
  [...document.querySelectorAll("[data-focus], a")].find((each) => nameOf(each) === focusOwed)?.focus({ preventScroll: true });
}
