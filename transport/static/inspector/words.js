// Values, times and errors, as a person reads them.

/** JavaScript would round an integer above 2^53, so such a one keeps its digits. */
export function parseExactly(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, read) => (isInexact(value, read?.source) ? JSON.rawJSON(read.source) : value));
}

const isInexact = (value, source) => typeof value === "number" && /^-?\d+$/.test(source) && !Number.isSafeInteger(value);

/** What was typed as JSON. Its numbers are sent as they were typed. */
export const parseTyped = (text) =>
  JSON.parse(text, (_, value, read) => (typeof value === "number" && read ? JSON.rawJSON(read.source) : value));

/** What starts like JSON and is not must be a slip, and would otherwise be sent as text. */
export function jsonOrText(text, what) {
  try {
    return parseTyped(text.trim());
  } catch (error) {
    if (!/^\s*[[{]/.test(text)) return text;
    throw new Error(`${what} is not valid JSON (${error.message}). To send it as text, put it in double quotes.`);
  }
}

const UNITS = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];

/** Exact, unless only the `most` largest units are wanted. */
export function duration(seconds, most = UNITS.length) {
  let left = Math.max(0, Math.round(seconds * 1000));
  if (left < 1000) return `${left} ms`;
  const parts = [];
  for (const [name, size] of UNITS) {
    const count = name === "s" ? left / size : Math.floor(left / size);
    left -= count * size;
    if (count) parts.push(`${count} ${name}`);
  }
  return parts.slice(0, most).join(" ");
}

export function ago(time) {
  const seconds = Math.floor(Date.now() / 1000 - time);
  return seconds < 60 ? "just now" : `${duration(seconds, 1)} ago`;
}

export function clock(time) {
  const date = new Date(time * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export const bytes = (size) => (size < 1e3 ? `${size} B` : size < 1e6 ? `${Math.ceil(size / 1e3)} kB` : `${(size / 1e6).toFixed(1)} MB`);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function tokens({ input_tokens, output_tokens }) {
  return input_tokens + output_tokens > 0 && `${input_tokens.toLocaleString("en")} in, ${counted(output_tokens, "token")} out`;
}

// The server words these for programs.
const CHANGED = "The session changed just before that, so nothing was done. Look at it again.";
const BY_CAUSE = {
  run_active: "The agent is still working. Wait for it, press Stop, or choose “If busy, queue”.",
  expected_mismatch: CHANGED,
  expected_mismatch_idle: CHANGED,
  entry_status_changed: CHANGED,
  session_exists: "A session with that id exists already. Choose another id.",
  scope: "Your token does not allow that. Sign in with the admin token.",
  session: "Your token opens only its own session. Sign in with the admin token.",
};

export function inWords(error) {
  if (error.code === "transport_error") return "The server does not answer. Try again when it is back.";
  if (error.name === "RunSupersededError") return "That turn has ended, and no longer waits for this.";
  if (error.name === "AnswerConflictError") return error.cause === "expired" ? "Its deadline had passed." : "Someone else had answered it already.";
  return Object.hasOwn(BY_CAUSE, error.cause ?? "") ? BY_CAUSE[error.cause] : error.message;
}
