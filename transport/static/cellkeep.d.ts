export type SessionStatus = "new" | "active" | "paused" | "completed" | "failed" | "interrupted";
export type RunStatus =
  | "queued" | "running" | "suspended" | "completed"
  | "failed" | "interrupted" | "continued" | "superseded";

export interface Failure {
  type: string;
  code: string;
  cause: string | null;
  message: string;
  retryable: boolean;
}

export class CellkeepError extends Error implements Failure {
  type: string;
  code: string;
  cause: string | null;
  retryable: boolean;
  current_run_id?: string;
  current_version?: number;
  run_id?: string;
  request_id?: string;
  signal_id?: string;
}

export interface Part {
  type: "text" | "reasoning" | "file";
  text: string;
  artifact_id: string | null;
  media_type: string | null;
  name: string | null;
}

export type FinishReason = "stop" | "tool_calls" | "length" | "filtered" | "refusal";

/** The cached tokens are a part of the input, and the reasoning tokens a part of the output. */
export interface Usage {
  input_tokens: number;
  output_tokens: number;
  cached_tokens: number;
  reasoning_tokens: number;
}

export interface Message {
  id: string;
  role: "system" | "user" | "assistant" | "tool";
  run_id: string | null;
  parts: Part[];
  text: string;
  tool_calls: { id: string; name: string; arguments: unknown }[];
  interrupted: boolean;
  call_id: string | null;
  name: string | null;
  result: unknown;
  outcome: "ok" | "error" | "denied" | "not_executed" | "unknown" | null;
  finish_reason?: FinishReason | null;
  usage?: Usage | null;
  /** The caller's own JSON. No model sees it. */
  metadata?: unknown;
}

export interface PendingCall {
  call_id: string;
  kind: "approval" | "client_tool";
  name: string;
  arguments: unknown;
  deadline: number | null;
  child: string | null;
}

export interface Run {
  id: string;
  turn_id: string;
  agent: string;
  entry: string;
  status: RunStatus;
  error: Failure | null;
}

export interface TurnResult {
  turn_id: string;
  run_id: string;
  status: RunStatus;
  text: string;
  output: unknown;
  error: Failure | null;
  finish_reason: FinishReason | null;
  usage: Usage;
  /** With that of the turn's sub-agents. */
  total_usage: Usage;
  pending: PendingCall[];
}

export interface Snapshot {
  id: string;
  epoch: string | null;
  seq: number;
  status: SessionStatus;
  version: number;
  state: unknown;
  run: Run | null;
  messages: Message[];
  message_count: number;
  pending: PendingCall[];
  queued: Run[];
  cell: string | null;
  waits: Wait[];
}

/** One thing that the live run waits for. `until` is a Unix time. */
export interface Wait {
  kind: "answer" | "child" | "time" | "signal";
  name: string | null;
  until: number | null;
  call_id: string | null;
  needs_a_caller: boolean;
}

/** Previews have no `seq`. The other fields depend on `type`. */
export interface SessionEvent {
  type: string;
  run_id: string | null;
  seq?: number;
  [field: string]: any;
}

/** A transcript to draw: the stored messages, and `preview`, the one being written. */
export interface View {
  seq: number;
  status: SessionStatus;
  state: unknown;
  turn_id: string | null;
  error: Failure | null;
  messages: Message[];
  message_count: number;
  preview: { message_id: string; text: string; reasoning: string } | null;
  pending: PendingCall[];
  queued: string[];
}

export interface SendOptions {
  agent?: string;
  run_id?: string;
  on_busy?: "reject" | "enqueue" | "interrupt" | "supersede" | "steer";
  /** JSON for this turn's tools and middleware. The model never sees it. */
  context?: unknown;
  /** A W3C trace context, which the turn's spans join. */
  traceparent?: string;
  owner_token?: string;
  expect?: { run_id?: string | null; run_status?: RunStatus; session_statuses?: SessionStatus[] };
  /** Tools that the caller runs itself. The agent's `client_tools` must allow them. */
  client_tools?: { name: string; description?: string; parameters?: object }[];
}

export interface InputMessage {
  id?: string;
  role?: Message["role"];
  text?: string;
  parts?: (Partial<Part> & { data?: string })[];
  metadata?: unknown;
}

export type Answer = { approved: boolean; reason?: string } | { result: unknown } | { error: string };
export type OnStatus = (status: "live" | "reconnecting" | "failed", error?: CellkeepError) => void;

export interface SocketOptions {
  /** The cell whose `on_connect` to run, if the session has none yet. A session token names its own. */
  cell?: string;
  /** With `false`, the admin token's socket is not one of a cell's connections. */
  presence?: boolean;
}

export interface Session {
  readonly id: string;
  /** Start a turn. It is sent again through outages, and lands once. */
  send(input: string | InputMessage[], options?: SendOptions): Promise<{ run: Run; replayed: boolean }>;
  submit(callId: string, answer: Answer): Promise<{ replayed: boolean }>;
  /** Call a cell's method, such as "sensor.record". It is sent again through outages, and lands once. */
  invoke<Result = any>(method: string, args?: object, options?: { request_id?: string }): Promise<Result>;
  /** Store a signal for the session's workflow. It is sent again through outages, and lands once. */
  signal(name: string, data?: unknown, options?: { signal_id?: string }): Promise<{ replayed: boolean }>;
  /** Any operation, by name. Only entries, `invoke` and `signal` are sent again. */
  call<Result = any>(operation: string, args?: object): Promise<Result>;
  /** Wait until a turn ends or needs an answer. */
  result(turnId: string): Promise<TurnResult>;
  /** Follow the events after a cursor, across reconnects. Returns a function that stops. */
  subscribe(options: SocketOptions & {
    after?: string | number;
    onEvents(events: SessionEvent[], cursor: string): void;
    onStatus?: OnStatus;
  }): () => void;
  /** Follow the transcript, starting from the newest `limit` messages. Returns a function that stops. */
  watch(
    onView: (view: View, events: SessionEvent[]) => void,
    options?: SocketOptions & { onStatus?: OnStatus; limit?: number },
  ): () => void;
}

export interface Filters {
  search?: string;
  labels?: Record<string, string>;
  agent?: string;
  after?: string;
  limit?: number;
}

/** `cost` is in dollars, for all but the `unpriced_tokens`. */
export interface UsageGroup {
  key: string | null;
  calls: number;
  usage: Usage;
  cost: number;
  unpriced_tokens: number;
}

export interface Client {
  /** With a `caller` or `claims`, an admin acts for that user. */
  session(id: string, user?: { caller?: string | number; claims?: Record<string, unknown> }): Session;
  sessions(query?: Filters & { status?: SessionStatus }): Promise<{
    sessions: { id: string; status: SessionStatus; labels: Record<string, string>; [field: string]: unknown }[];
    next: string | null;
  }>;
  /** The calls that wait for an answer in any session, oldest first. */
  pending(query?: Filters): Promise<{
    calls: (PendingCall & { session_id: string; agent: string | null; labels: Record<string, string>; asked_at: number })[];
    next: string | null;
    count: number;
  }>;
  /** Failed turns and parked deliveries in any session, oldest first. `since` is in seconds since 1970. */
  failures(query?: Filters & { since?: number; cause?: string }): Promise<{
    causes: { cause: string; count: number; first_at: number; last_at: number; message: string }[];
    failures: {
      session_id: string; kind: "turn" | "send" | "alarm" | "hook"; id: string; name: string;
      cause: string; message: string; failed_at: number; caller: string | null; caution: string | null;
    }[];
    next: string | null;
  }>;
  usage(query?: { by?: "agent" | "model" | "day" | "hour" | `label:${string}`; since?: number }): Promise<{
    by: string;
    groups: UsageGroup[];
    total: UsageGroup;
  }>;
}

/**
 * `token` may be a function, which is asked before each request. `timeout` is in milliseconds.
 * `parse` replaces `JSON.parse`, for example to keep integers above 2^53 exact.
 */
export function connect(
  url: string | URL,
  options?: {
    token?: string | (() => string | Promise<string>);
    /** They go with every request. The client then follows server-sent events, and opens no socket. */
    headers?: Record<string, string>;
    /** "include" sends cookies to an app on another origin. */
    credentials?: "omit" | "same-origin" | "include";
    timeout?: number;
    parse?: (text: string) => unknown;
  },
): Client;
export function viewOf(snapshot?: Snapshot): View;
export function reduce(view: View, event: SessionEvent): View;
