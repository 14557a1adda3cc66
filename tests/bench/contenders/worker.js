// The same turn as a SQLite-backed Durable Object, speaking enough of cellkeep's wire format for
// one client to drive both. It stores no deltas. With BATCH, it packs events into frames by hand.
import { DurableObject } from "cloudflare:workers";

const DELTA = "d".repeat(10);

export class Session extends DurableObject {
  constructor(ctx, env) {
    super(ctx, env);
    this.sql = ctx.storage.sql;
    this.sql.exec("CREATE TABLE IF NOT EXISTS messages (seq INTEGER PRIMARY KEY, body TEXT)");
    this.ready = [];
  }

  async fetch(request) {
    if (request.headers.get("upgrade")) {
      const [client, server] = Object.values(new WebSocketPair());
      this.ctx.acceptWebSocket(server);
      server.send('{"hello":{}}');
      return new Response(null, { status: 101, webSocket: client });
    }
    if (request.method === "POST") {
      this.sql.exec("INSERT INTO messages (body) VALUES (?)", await request.text());
      return Response.json({ version: 1 });
    }
    return Response.json(this.sql.exec("SELECT count(*) AS message_count FROM messages").one());
  }

  async webSocketMessage(socket, text) {
    const { id, op, args } = JSON.parse(text);
    if (op === "invoke") return socket.send(JSON.stringify({ id, result: { result: this.record(args.arguments) } }));
    this.sockets = this.ctx.getWebSockets();
    this.history ??= this.sql.exec("SELECT body FROM messages").toArray().map((row) => JSON.parse(row.body));
    this.run_id = crypto.randomUUID().slice(0, 16);
    await this.store({ role: "user", text: args.input });
    if (args.agent === "burst") {
      await this.store(this.model(this.history, Number(args.input)));
    } else if (args.agent === "live") {
      await this.store(await this.ask());
    } else {
      await this.store({ ...this.model(this.history, 20), tool_calls: [{ name: "lookup", arguments: {} }] });
      await this.store({ role: "tool", result: "r".repeat(200) });
      await this.store(this.model(this.history, 20));
    }
    this.emit({ type: "run_finished", status: "completed" });
    this.flush();
  }

  webSocketClose() {}

  // The output gate holds the answer back until the row is synced.
  record({ value }) {
    this.hasReadings ??= this.sql.exec("CREATE TABLE IF NOT EXISTS readings (id INTEGER PRIMARY KEY, time REAL, value REAL)");
    return this.sql.exec("INSERT INTO readings VALUES (NULL, ?, ?) RETURNING id", Date.now() / 1000, value).one().id;
  }

  model(history, deltas) {
    const message_id = crypto.randomUUID().slice(0, 16);
    for (let sent = 0; sent < deltas; sent++) this.emit({ type: "text_delta", message_id, text: DELTA });
    return { id: message_id, role: "assistant", text: DELTA.repeat(deltas) };
  }

  async ask() {
    const [message_id, messages] = [crypto.randomUUID().slice(0, 16), this.history.map(({ role, text }) => ({ role, content: text }))];
    const response = await fetch(`${this.env.PROVIDER}/chat/completions`, { method: "POST", body: JSON.stringify({ messages, stream: true }) });
    let [unread, whole] = ["", ""];
    for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
      const events = (unread + piece).split("\n\n");
      unread = events.pop();
      for (const event of events) {
        const text = event !== "data: [DONE]" && JSON.parse(event.slice(6)).choices[0].delta.content;
        if (text) (whole += text), this.emit({ type: "text_delta", message_id, text });
      }
    }
    return { id: message_id, role: "assistant", text: whole };
  }

  // A real model or tool would wait at the output gate; the scripted ones wait here instead.
  async store(message) {
    this.flush();
    this.sql.exec("INSERT INTO messages (body) VALUES (?)", JSON.stringify(message));
    this.history.push(message);
    await this.ctx.storage.sync();
    this.emit({ type: "message", message });
  }

  emit(event) {
    this.ready.push({ ...event, run_id: this.run_id });
    if (!this.env.BATCH) this.flush();
  }

  flush() {
    if (!this.ready.length) return;
    const frame = JSON.stringify({ events: this.ready.splice(0) });
    for (const socket of this.sockets) socket.send(frame);
  }
}

export default {
  fetch: (request, env) => env.SESSIONS.getByName(new URL(request.url).pathname.split("/")[3]).fetch(request),
};
