// One client for every server: `node client.mjs PORT MEASURE NUMBERS...` prints JSON.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import http from "node:http";
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";

const WebSocket = createRequire(`${process.cwd()}/`)("ws");
const [port, measure, ...numbers] = process.argv.slice(2);
const base = `127.0.0.1:${port}/v1/sessions`;
const agent = new http.Agent({ keepAlive: true });
const prefix = Math.random().toString(36).slice(2, 8);
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, at) => make(at)));
const percentile = (values, share) => values.toSorted((a, b) => a - b)[Math.floor(share * (values.length - 1))];

function request(path, body) {
  return new Promise((answered, failed) => {
    const sent = http.request(`http://${base}/${prefix}${path}`, { agent, method: body ? "POST" : "GET" }, async (response) => {
      const text = (await response.toArray()).join("");
      response.statusCode === 200 ? answered(JSON.parse(text)) : failed(new Error(text));
    });
    sent.on("error", failed).end(body && JSON.stringify(body));
  });
}

function open(id, onDelta = () => {}) {
  const socket = new WebSocket(`ws://${base}/${prefix}${id}/ws`, { perMessageDeflate: false });
  const session = {
    deltas: 0,
    finished: () => new Promise((done) => (session.done = done)),
    send: (args) => (socket.send(JSON.stringify({ id: 1, op: "execute", args })), session.finished()),
    invoke: (args) => (socket.send(JSON.stringify({ id: 2, op: "invoke", args })), session.finished()),
  };
  return new Promise((ready) =>
    socket.on("message", (data) => {
      const frame = JSON.parse(data);
      assert.equal(frame.error, undefined);
      if (frame.hello) ready(session);
      if (frame.id === 2) session.done(frame.result.result);
      for (const event of frame.events ?? []) {
        if (event.type === "text_delta") (session.deltas += event.text.length / 10), onDelta(event.text);
        if (event.type === "run_finished") assert.equal(event.status, "completed"), session.done();
      }
    }),
  );
}

// As the SDK's own client does, but it sends only the new message, which is less work for the server.
function openAgent(id) {
  const socket = new WebSocket(`ws://127.0.0.1:${port}/agents/sessions/${prefix}${id}`, { perMessageDeflate: false });
  const session = {
    deltas: 0,
    send({ input }) {
      const body = JSON.stringify({ messages: [{ id: randomUUID(), role: "user", parts: [{ type: "text", text: input }] }] });
      socket.send(JSON.stringify({ type: "cf_agent_use_chat_request", id: randomUUID(), init: { method: "POST", body } }));
      return new Promise((done) => (session.done = done));
    },
  };
  socket.on("message", (data) => {
    const { type, body, done, error } = JSON.parse(data);
    if (type !== "cf_agent_use_chat_response") return;
    assert.ok(!error, body);
    if (body && JSON.parse(body).type === "text-delta") session.deltas++;
    if (done) session.done();
  });
  return new Promise((ready) => socket.on("open", () => ready(session)));
}

async function converse(connect, atOnce, inARow, turns) {
  const { seconds, client_cpu } = await timed(() =>
    times(atOnce, async (lane) => {
      for (let number = 0; number < inARow; number++) {
        const session = await connect(`${lane}-${number}`);
        for (let turn = 0; turn < turns; turn++) await session.send({ input: "q".repeat(100) });
        assert.equal(session.deltas, 40 * turns);
      }
    }),
  );
  return { turns_per_second: (atOnce * inARow * turns) / seconds, client_cpu };
}

async function timed(work) {
  const [began, cpu] = [performance.now(), process.cpuUsage()];
  await work();
  const [seconds, used] = [(performance.now() - began) / 1000, process.cpuUsage(cpu)];
  return { seconds, client_cpu: (used.user + used.system) / 1e6 / seconds };
}

const MEASURES = {
  async turns(atOnce, inARow, turns) {
    const measured = await converse(open, atOnce, inARow, turns);
    await times(atOnce, async (lane) => assert.equal((await request(`${lane}-0?limit=0`)).message_count, 4 * turns));
    return measured;
  },

  // It stores a whole reply, with its tool's result, as one message.
  async agent_turns(atOnce, inARow, turns) {
    const measured = await converse(openAgent, atOnce, inARow, turns);
    const stored = (lane) => fetch(`http://127.0.0.1:${port}/agents/sessions/${prefix}${lane}-0/get-messages`);
    await times(atOnce, async (lane) => assert.equal((await (await stored(lane)).json()).length, 2 * turns));
    return measured;
  },

  // Each caller has a socket of its own, and waits for one answer before its next call.
  async methods(sessions, callers, calls) {
    const record = (socket) => socket.invoke({ method: "sensor.record", arguments: { value: 21.4 }, request_id: randomUUID() });
    const all = await times(sessions, () => []);
    const sockets = await times(sessions * callers, (at) => open(at % sessions));
    await times(sessions, (at) => record(sockets[at])); // Making the file is not part of the time.
    const { seconds } = await timed(() =>
      times(sockets.length, async (at) => {
        for (let call = 0; call < calls; call++) all[at % sessions].push(await record(sockets[at]));
      }),
    );
    for (const rows of all) assert.deepEqual([new Set(rows).size, Math.max(...rows)], [callers * calls, callers * calls + 1]);
    return { calls_per_second: (sockets.length * calls) / seconds };
  },

  async fan_out(sockets, events) {
    const all = await times(sockets, () => open("fan"));
    const { seconds, client_cpu } = await timed(() =>
      Promise.all(all.map((each, at) => (at ? each.finished() : each.send({ agent: "burst", input: `${events}` })))),
    );
    assert.ok(all.every((each) => each.deltas === events));
    return { deliveries_per_second: (sockets * events) / seconds, client_cpu };
  },

  async first_request(sessions) {
    const took = [];
    for (let at = 0; at < sessions; at++) {
      took.push((await timed(() => request(`${at}/save_state`, { state: "q".repeat(100), version: 0 }))).seconds);
    }
    return { milliseconds: 1000 * percentile(took, 0.5) };
  },

  async streams(count, deltas) {
    const delays = [];
    // Each delta is the time at which it was due, and an event may hold several.
    const note = (text) => text.trim().split(" ").forEach((due) => delays.push(performance.timeOrigin + performance.now() - Number(due)));
    const all = await times(count, (at) => open(at, note));
    // People do not all press Enter in the same instant, so they start within a second.
    await Promise.all(all.map((each, at) => sleep((1000 * at) / count).then(() => each.send({ agent: "live", input: `${deltas}` }))));
    assert.equal(delays.length, count * deltas);
    return { p50: percentile(delays, 0.5), p99: percentile(delays, 0.99) };
  },

  // One session's turns, while four sockets send another session requests as fast as it answers.
  async beside_a_flood(turns) {
    const frame = JSON.stringify({ id: 1, op: "add_fact", args: { subject: "s", value: "x".repeat(1000), author: "a" } });
    await times(4, () => {
      const socket = new WebSocket(`ws://${base}/${prefix}flood/ws?after=end`);
      socket.on("message", (data) => data.indexOf('{"id"') === 0 && socket.send(frame));
      return new Promise((ready) => socket.on("open", () => ready(times(200, () => socket.send(frame)))));
    });
    const [quiet, took] = [await open("quiet"), []];
    while (took.length < turns) took.push(1000 * (await timed(() => quiet.send({ input: "q".repeat(100) }))).seconds);
    return { p50: percentile(took, 0.5), worst: Math.max(...took) };
  },

  // Each session has one turn and keeps its socket, until standard input closes.
  async hold(sessions) {
    await times(10, async () => {
      while (sessions-- > 0) await (await open(sessions)).send({ input: "q".repeat(100) });
    });
    console.log("{}");
    await process.stdin.toArray();
    return {};
  },
};

console.log(JSON.stringify(await MEASURES[measure](...numbers.map(Number))));
process.exit();
