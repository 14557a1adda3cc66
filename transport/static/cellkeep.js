// The cellkeep client for browsers and node. It has no dependencies; cellkeep.d.ts has its types.

const ID_ARGUMENTS = { invoke: "request_id", signal: "signal_id" };
const ENTRIES = new Set(["execute", "resume", "retry"]);
const SETTLING = new Set([
  "run_finished", "run_started", "call_pending", "status_changed", "input_withdrawn", "reset",
]);

// For each client and session, the write that the next one waits for.
const lastWrites = new WeakMap();

export class CellkeepError extends Error {
  constructor({ message, ...fields }) {
    super(message);
    Object.assign(this, { name: fields.type }, fields);
  }
}

const transportError = (type, message, retryable) =>
  new CellkeepError({ type, code: "transport_error", cause: null, message, retryable });
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const backoff = (failures) => sleep(Math.min(2000, 100 * 2 ** failures) * (0.5 + Math.random() / 2));
const isOutage = (error) =>
  error.code === "transport_error" || (error.code === "overloaded" && error.cause === "shutting_down") || error.outcome_unknown;

function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function connect(url, options = {}) {
  return new Client(url, options);
}

class Client {
  constructor(url, { token, headers, credentials, timeout = 120_000, parse = JSON.parse }) {
    this.url = String(url).replace(/\/+$/, "");
    this.token = token;
    this.headers = headers;
    this.credentials = credentials;
    this.timeout = timeout;
    this.parse = parse;
    lastWrites.set(this, new Map());
  }

  session(id, { caller, claims } = {}) {
    if (caller == null && claims == null) return new Session(this, id);
    const user = encodeURIComponent(JSON.stringify({ caller: caller == null ? null : String(caller), claims }));
    const acting = Object.assign(Object.create(this), { headers: { ...this.headers, "cellkeep-acting-for": user } });
    lastWrites.set(acting, lastWrites.get(this));
    return new Session(acting, id);
  }

  sessions(query = {}) {
    return this.request(`/v1/sessions?${filters(query)}`);
  }

  pending(query = {}) {
    return this.request(`/v1/pending?${filters(query)}`);
  }

  failures(query = {}) {
    return this.request(`/v1/failures?${filters(query)}`);
  }

  usage(query = {}) {
    return this.request(`/v1/usage?${filters(query)}`);
  }

  async request(path, body, signal = AbortSignal.timeout(this.timeout)) {
    const post = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
    const response = await this.fetch(path, { ...post, signal });
    return response.text().then((text) => this.parse(text)).catch(() => {
      throw transportError("TransportError", "The server's answer was cut short.", true);
    });
  }

  async fetch(path, { headers, ...init } = {}) {
    const token = typeof this.token === "function" ? await this.token() : this.token;
    headers = { ...this.headers, ...headers, ...(token && { authorization: `Bearer ${token}` }) };
    const response = await fetch(this.url + path, { ...init, headers, credentials: this.credentials }).catch(() => {
      throw transportError("TransportError", `Cannot reach ${this.url}.`, true);
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    if (error) throw new CellkeepError(error);
    throw transportError("TransportError", `The server answered ${response.status}.`, true);
  }
}

class Session {
  constructor(client, id) {
    this.client = client;
    this.id = id;
    this.path = `/v1/sessions/${encodeURIComponent(id)}`;
  }

  send(input, options = {}) {
    return this.call("execute", { ...options, input });
  }

  submit(call_id, answer) {
    return this.#write("submit", { ...answer, call_id });
  }

  async invoke(method, args = {}, { request_id } = {}) {
    return (await this.call("invoke", { method, arguments: args, request_id })).result;
  }

  signal(name, data = null, { signal_id } = {}) {
    return this.call("signal", { name, data, signal_id });
  }

  async call(operation, args = {}) {
    if (Object.hasOwn(ID_ARGUMENTS, operation)) return this.#once(operation, ID_ARGUMENTS[operation], args);
    if (!ENTRIES.has(operation)) return this.client.request(`${this.path}/${operation}`, args);
    // Minted outside the retries, so that every resend is the same run.
    const run_id = args.run_id ?? newId();
    try {
      if (args.wait !== true) return await this.#write(operation, { ...args, run_id });
      // Waiting for the result must not hold up later writes, so that is a second request.
      const { replayed } = await this.#write(operation, { ...args, run_id, wait: false });
      return { ...(await this.#persist(operation, { ...args, run_id })), replayed };
    } catch (error) {
      if (!isOutage(error)) throw error;
    }
    const { run } = await this.#persist("abandon", { run_id }).catch(() => {
      const message = `Run ${run_id} may or may not have started. Send it again with that run_id.`;
      throw Object.assign(transportError("RunStartOutcomeUnknownError", message, false), { run_id });
    });
    if (run) return { run, replayed: true };
    throw transportError("RunStartAbandonedError", `Run ${run_id} did not start.`, true);
  }

  async result(turn_id) {
    for (;;) {
      const { result, cursor } = await this.#persist("read_turn", { turn_id });
      if (result.seq !== null) return result;
      let stop;
      await new Promise((changed, failed) => {
        stop = this.subscribe({
          after: cursor,
          presence: false,
          onEvents: (events) => events.some((event) => SETTLING.has(event.type)) && changed(),
          onStatus: (status, error) => status === "failed" && failed(error),
        });
      }).finally(() => stop());
    }
  }

  subscribe({ after = 0, onEvents, onStatus = () => {}, cell, presence = true }) {
    const stopped = new AbortController();
    // A socket can carry no headers of ours.
    const follow = typeof WebSocket === "function" && !this.client.headers ? this.#followSocket : this.#followResponse;
    let failures = 0;
    const feed = {
      cursor: after,
      socketQuery: new URLSearchParams({ ...(cell && { cell }), ...(!presence && { presence }) }),
      signal: stopped.signal,
      opened() {
        failures = 0;
        onStatus("live");
      },
      take(events, cursor) {
        if (stopped.signal.aborted) return;
        feed.cursor = cursor;
        onEvents(events, cursor);
      },
    };
    (async () => {
      while (!stopped.signal.aborted) {
        const error = await follow.call(this, feed).catch((raised) => raised);
        if (stopped.signal.aborted) return;
        const renewable = error?.cause === "expired" && typeof this.client.token === "function";
        if (error?.retryable === false && !renewable) return onStatus("failed", error);
        onStatus("reconnecting");
        await backoff(failures++);
      }
    })();
    return () => stopped.abort();
  }

  watch(onView, { onStatus = () => {}, limit = 200, ...socket } = {}) {
    let stopped = false;
    let stop = () => {};
    this.#persist("snapshot", { limit }, () => (onStatus("reconnecting"), !stopped)).then(
      (snapshot) => {
        if (stopped) return;
        let view = viewOf(snapshot);
        onView(view, []);
        const after = snapshot.epoch ? `${snapshot.epoch}:${snapshot.seq}` : 0;
        const onEvents = (events) => onView((view = events.reduce(reduce, view)), events);
        stop = this.subscribe({ ...socket, after, onEvents, onStatus });
      },
      (error) => stopped || onStatus("failed", error),
    );
    return () => ((stopped = true), stop());
  }

  async #once(operation, idName, args) {
    const id = args[idName] ?? newId();
    return this.#write(operation, { ...args, [idName]: id }).catch((error) => {
      if (!isOutage(error)) throw error;
      error.message += ` It may or may not have happened. Send it again with ${idName} ${id}.`;
      throw Object.assign(error, { [idName]: id, retryable: id === args[idName] });
    });
  }

  // One at a time, or an outage would shuffle them. The time in line counts towards the timeout.
  #write(operation, args) {
    const [line, deadline] = [lastWrites.get(this.client), AbortSignal.timeout(this.client.timeout)];
    const send = () => this.#persist(operation, args, null, deadline);
    const answer = line.has(this.id) ? line.get(this.id).then(send) : send();
    const settled = answer.catch(() => {}).then(() => line.get(this.id) === settled && line.delete(this.id));
    line.set(this.id, settled);
    return answer;
  }

  // Only for what is safe to send twice.
  async #persist(operation, args, keepTrying, deadline = keepTrying ? null : AbortSignal.timeout(this.client.timeout)) {
    for (let failures = 0; ; failures++) {
      try {
        return await this.client.request(`${this.path}/${operation}`, args, deadline ?? undefined);
      } catch (error) {
        // After a lost answer, "try again later" does not mean that nothing was done.
        if (!(isOutage(error) || (failures > 0 && error.retryable))) throw error;
        if (keepTrying ? !keepTrying() : deadline.aborted) {
          throw transportError("TransportError", `No answer to ${operation}: ${error.message}`, true);
        }
      }
      await backoff(failures);
    }
  }

  async #followSocket(feed) {
    const { client } = this;
    const query = `after=${encodeURIComponent(feed.cursor)}`;
    // A browser hides why a socket was refused, and this request would be refused the same way.
    await client.request(`${this.path}/events?limit=0&${query}`);
    const token = typeof client.token === "function" ? await client.token() : client.token;
    const encoded = token && btoa(token).replace(/=/g, "").replace(/\+/g, "-").replace(/\//g, "_");
    const protocols = ["cellkeep", ...(token ? [`cellkeep.token.${encoded}`] : [])];
    if (feed.signal.aborted) return;
    const path = `${this.path}/ws?${query}&${feed.socketQuery}`;
    const url = new URL(client.url + path, globalThis.location?.href);
    const socket = new WebSocket(url.href.replace(/^http/, "ws"), protocols);
    const close = () => socket.close();
    feed.signal.addEventListener("abort", close);
    let farewell;
    await new Promise((ended) => {
      socket.onclose = socket.onerror = ended;
      socket.onmessage = ({ data }) => {
        const frame = client.parse(data);
        farewell = frame.error;
        if (frame.hello) feed.opened();
        if (frame.events) feed.take(frame.events, frame.cursor);
      };
    });
    feed.signal.removeEventListener("abort", close);
    if (farewell) throw new CellkeepError(farewell);
  }

  // For node before 22, which has no WebSocket.
  async #followResponse(feed) {
    const response = await this.client.fetch(
      `${this.path}/events?after=${encodeURIComponent(feed.cursor)}`,
      { headers: { accept: "text/event-stream" }, signal: feed.signal },
    );
    feed.opened();
    let unread = "";
    for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
      const blocks = (unread + text).split("\n\n");
      unread = blocks.pop();
      let { cursor } = feed;
      const events = [];
      for (const line of blocks.flatMap((block) => block.split("\n"))) {
        if (line.startsWith("id: ")) cursor = line.slice(4);
        if (line.startsWith("data: ")) events.push(this.client.parse(line.slice(6)));
      }
      const failure = events.at(-1)?.type ? null : events.pop();
      if (events.length) feed.take(events, cursor);
      if (failure) throw new CellkeepError(failure.error);
    }
  }
}

export function viewOf(snapshot = {}) {
  const { seq = 0, status = "new", state = {}, messages = [], pending = [] } = snapshot;
  const turn_id = snapshot.run?.turn_id ?? null;
  return {
    seq, status, state, messages, pending, turn_id,
    message_count: snapshot.message_count ?? 0,
    queued: (snapshot.queued ?? []).map((run) => run.id),
    error: snapshot.run?.error ?? null,
    preview: null,
  };
}

export function reduce(view, event) {
  if (event.seq <= view.seq) return view;
  if (event.type === "reset") return viewOf(event.snapshot);
  const changes = Object.hasOwn(CHANGES, event.type) ? CHANGES[event.type](view, event) : {};
  return { ...view, seq: event.seq ?? view.seq, ...changes };
}

function extend(view, { message_id }, field, text) {
  const same = view.preview?.message_id === message_id;
  const preview = same ? view.preview : { message_id, text: "", reasoning: "" };
  return { preview: { ...preview, [field]: preview[field] + text } };
}

function filters({ labels, ...rest }) {
  const named = Object.entries(labels ?? {}).map(([name, value]) => [`label.${name}`, String(value)]);
  return new URLSearchParams([...Object.entries(rest), ...named].filter(([, value]) => value != null));
}

const without = (ids, id) => ids.filter((other) => other !== id);

const CHANGES = {
  text_delta: (view, event) => extend(view, event, "text", event.text),
  reasoning_delta: (view, event) => extend(view, event, "reasoning", event.text),
  partial: (view, { message_id, text, reasoning }) => ({ preview: { message_id, text, reasoning } }),
  message: (view, { message }) => ({
    messages: [...view.messages, message],
    message_count: view.message_count + 1,
    preview: view.preview?.message_id === message.id ? null : view.preview,
  }),
  run_started: (view, { turn_id, run_id }) => ({
    status: "active", turn_id, error: null, preview: null, queued: without(view.queued, run_id),
  }),
  run_finished: (view, { status, error }) => ({
    status: status === "suspended" ? "paused" : status, error, preview: null,
  }),
  run_terminated: () => ({ preview: null }),
  status_changed: (view, { status }) => ({ status }),
  state_changed: (view, { state }) => ({ state }),
  rewound: (view, { message_count, state }) => {
    const kept = view.messages.length - (view.message_count - message_count);
    return { messages: view.messages.slice(0, Math.max(0, kept)), message_count, state };
  },
  input_queued: (view, { turn_id }) => ({ queued: [...view.queued, turn_id] }),
  input_withdrawn: (view, { turn_id }) => ({ queued: without(view.queued, turn_id) }),
  call_pending: (view, { call_id, kind, name, arguments: args, deadline, child }) => ({
    pending: [...view.pending, { call_id, kind, name, arguments: args, deadline, child }],
  }),
  call_answered: (view, { call_id }) => ({
    pending: view.pending.filter((call) => call.call_id !== call_id),
  }),
};
