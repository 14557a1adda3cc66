// The filters of the list of sessions. They are in the address, so that it can be shared.
import { kept } from "./place.js";

const NAMES = ["search", "status", "agent", "labels"];

export const filter = (name) => kept.get(`list ${name}`, "").trim() || undefined;
export const usedFilters = () => NAMES.filter(filter);

/** It says whether any has changed. */
export function readFilters() {
  const given = new URLSearchParams(location.search);
  const changed = NAMES.filter((name) => (given.get(name) || undefined) !== filter(name));
  for (const name of changed) kept.set(`list ${name}`, given.get(name));
  return changed.length > 0;
}

export function writeFilters() {
  const address = new URL(location);
  for (const name of NAMES) filter(name) ? address.searchParams.set(name, filter(name)) : address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

// A comma ends a value only where another name follows. A value in double quotes is JSON.
const LABEL = /\s*([^=]+?)\s*=\s*(?:("(?:[^"\\]|\\.)*")|(.*?))\s*(?:,(?=[^,=]+=)|,?\s*$)/gy;

export function readLabels(text = "") {
  const pairs = [...text.matchAll(LABEL)];
  if (text && !pairs.length) throw new Error("Write each label as name=value, with commas between them. A value may be in double quotes.");
  return Object.fromEntries(pairs.map(([, name, quoted, plain]) => [name, quoted ? JSON.parse(quoted) : plain]));
}
