// Choosing how far back a view looks.
import { field, kept, options } from "./place.js";

const PERIODS = [["1", "The last hour"], ["24", "The last day"], ["168", "The last week"], ["720", "The last 30 days"], ["", "All time"]];

export const periodField = (name, initial, changed) => field("select", name, { "aria-label": "Period", initial, changed }, options(PERIODS));

/** Its start as a Unix time, or nothing for all time. */
export function period(name, initial) {
  const hours = Number(kept.get(name, initial));
  return hours ? Date.now() / 1000 - hours * 3600 : undefined;
}
