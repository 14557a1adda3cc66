// Fetching what a view shows, again whenever it may have changed.
import { redraw } from "./dom.js";

const PAUSE_MS = 150;
const outages = new Set();

export const isOffline = () => outages.size > 0;

export function setOnline(source, isOnline) {
  isOnline ? outages.delete(source) : outages.add(source);
  redraw();
}

/**
 * It has the last `data`, or an `error`. Requests never overlap.
 * An outage keeps the data, unless `question` shows that the reader has asked for something else.
 */
export function loader(load, question = () => null) {
  let answered;
  let isRunning = false;
  let isWantedAgain = false;
  const self = { data: null, error: null, refresh };
  async function refresh() {
    isWantedAgain = isRunning;
    if (isRunning) return;
    isRunning = true;
    const asked = JSON.stringify(question());
    try {
      Object.assign(self, { data: await load(), error: null });
      answered = asked;
    } catch (error) {
      if (error.code === "unauthorized") location.reload();
      if (asked !== answered) self.data = null;
      if (!(error.retryable && self.data)) self.error = error;
    }
    redraw();
    await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    isRunning = false;
    if (isWantedAgain) refresh();
  }
  return self;
}

/** For what no stream tells of. It gives a function that stops it. */
export function poll(refresh, ms) {
  const timer = setInterval(() => document.hidden || refresh(), ms);
  return () => clearInterval(timer);
}
