// The server parses Markdown into a tree of elements. Until it answers, the text shows as it is.
import { h, redraw } from "./dom.js";

// The server takes no more at once.
const MOST_CHARACTERS = 100_000;
const MOST_TEXTS = 200;
const MOST_KEPT = 6000;
const PAUSE_MS = 100;

// By message: the text that was last parsed, and its elements.
const parsed = new Map();
const wanted = new Map();
let client;
let path;
let isAsking = false;

export function startMarkdown(given, session) {
  client = given;
  path = `/inspector/_markdown${session ? `?session=${encodeURIComponent(session)}` : ""}`;
}

/** It changes when `markdown` has something new to give for this message. */
export const markdownOf = (id) => parsed.get(id);

export function markdown(id, text) {
  const known = parsed.get(id);
  if (known?.text !== text && text && text.length <= MOST_CHARACTERS) {
    wanted.set(id, text);
    queueMicrotask(askForAll);
  }
  // While a reply grows, its last tree is a moment behind.
  const isUsable = known?.elements && text.startsWith(known.text) && text.length <= MOST_CHARACTERS;
  if (!isUsable) return h(".plain", text);
  return h(".markdown", known.elements, hasFailed && h(".plain", text.slice(known.text.length)));
}

let hasFailed = false;

async function askForAll() {
  if (isAsking) return;
  isAsking = true;
  while (wanted.size) {
    let room = MOST_CHARACTERS;
    const batch = [...wanted].slice(-MOST_TEXTS).reverse().filter(([, text]) => text.length <= room && (room -= text.length) >= 0);
    const texts = batch.map(([, text]) => text.toWellFormed());
    const answer = await client.request(path, { texts }).catch((error) => (error.retryable ? null : { trees: [] }));
    hasFailed = !answer;
    for (const [index, [id, text]] of answer ? batch.entries() : []) {
      parsed.delete(id);
      parsed.set(id, { text, elements: answer.trees[index]?.map(elementOf) });
      if (wanted.get(id) === text) wanted.delete(id);
      if (parsed.size > MOST_KEPT) parsed.delete(parsed.keys().next().value);
    }
    redraw();
    await new Promise((wake) => setTimeout(wake, answer ? PAUSE_MS : 10 * PAUSE_MS));
  }
  isAsking = false;
}

function elementOf(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  // The page has headings of its own, and a reply's come under them.
  const level = /^h(\d)$/.exec(tag)?.[1];
  const element = h(level ? `h${Math.min(6, +level + 1)}` : tag, { ...attributes, tabindex: tag === "pre" ? 0 : null }, children.map(elementOf));
  return tag === "table" ? h(".wide", { tabindex: 0 }, element) : element;
}
