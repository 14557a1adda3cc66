// The guided tour of `cellkeep demo`. The server runs each stop, except the one that kills it.
import { button } from "./actions.js";
import { h, redraw } from "./dom.js";
import { loader } from "./loading.js";
import { badge, loaded, sessionLink } from "./parts.js";
import { kept, scroller } from "./place.js";
import { inWords } from "./words.js";

// Stops run one after another, since one of them kills the server.
let last = Promise.resolve();
const underWay = new Map();

export function tourView(app) {
  const demo = loader(() => app.client.request("/demo"));
  demo.refresh();
  const intro = h("p", "Each stop runs on the real runtime and checks one promise. Its evidence appears with it.");
  const stops = () => loaded(demo, (data) => data.stops.map((stop, index) => drawStop(app, stop, index + 1)));
  return { draw: () => scroller("tour", { role: "group", "aria-label": "Tour" }, h("h1", "A tour of the promises"), intro, stops()) };
}

function drawStop(app, { name, title, text }, number) {
  const outcome = kept.get(`tour ${name}`, { evidence: ["Not run yet."] });
  const verdict = underWay.get(name) ?? outcome.verdict;
  function start() {
    underWay.set(name, "waiting");
    redraw();
    return (last = last.then(() => run(app, name)));
  }
  const link = !underWay.has(name) && outcome.session && sessionLink(outcome.session, "See its trace", "trace");
  const about = h("div", h("h2", `${number}. ${title}`), h("p", text), h(".row", button("Run", start, { about: name, primary: true }), verdict && badge(verdict), link));
  return h("section.stop", { key: name, "data-stop": name, "data-anchor": name }, about, h("div", { "aria-live": "polite" }, h("pre.whole", outcome.evidence.join("\n"))));
}

async function run(app, name) {
  const keep = (outcome) => kept.set(`tour ${name}`, outcome);
  underWay.set(name, "running");
  redraw();
  try {
    const { held, evidence, session } = await (name === "kill" ? killMidReply(app, (lines) => keep({ evidence: lines })) : app.client.request(`/demo/${name}`, {}));
    keep({ verdict: held ? "held" : "broken", evidence, session });
  } catch (error) {
    keep({ verdict: "error", evidence: [inWords(error), "Press Run to try this stop again."] });
  }
  underWay.delete(name);
}

async function killMidReply(app, show) {
  const session = app.client.session(`tour-kill-${Math.random().toString(36).slice(2, 6)}`);
  const { pid } = await app.client.request("/demo");
  const { run } = await session.send("Tell me a story.", { agent: "storyteller" });
  const lines = [`Process ${pid} is streaming a reply.`];
  const seqs = [];
  let stop;
  let killed = false;
  await new Promise((finished, failed) => {
    let text = "";
    stop = session.subscribe({
      onStatus: (status, error) => status === "failed" && failed(error),
      onEvents(events, cursor) {
        for (const event of events) {
          if (event.seq) seqs.push(event.seq);
          if (event.type === "text_delta") text += event.text;
          if (event.type === "partial" || event.type === "run_terminated") text = event.text ?? "";
          if (event.entry === "recover") lines.push(`A new process recovered the turn at event ${event.seq}.`);
          if (event.type === "run_finished") finished();
        }
        if (!killed && text.length > 40) {
          killed = true;
          lines.push(`kill -9 ${pid}, at cursor ${cursor}, after: "${text.trim()}"`);
          app.client.request("/demo/kill", {}).catch(() => {});
        }
        show([...lines, "", text]);
      },
    });
  }).finally(() => stop());
  const [result, { messages }, now] = await Promise.all([session.result(run.id), session.call("messages"), app.client.request("/demo")]);
  lines.push(`Process ${now.pid} finished it. This page saw events ${seqs.join(", ")}.`, `Stored replies: ${messages.length - 1}.`);
  const held = now.pid !== pid && result.status === "completed" && messages.length === 2 && seqs.every((seq, at) => seq === at + 1);
  return { held, evidence: lines, session: session.id };
}
