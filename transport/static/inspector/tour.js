// The guided tour of `cellkeep demo`. The server runs each stop, except the one that kills it.
import { badge, button, fill, h, sessionHref } from "./dom.js";

export function showTour(root, app) {
  const stops = h("div");
  const intro = h("p", "Each stop runs on the real runtime and checks one promise. Its evidence appears beside it.");
  fill(root, h(".scroll", h("h1", "A tour of the promises"), intro, stops));
  app.client.request("/demo").then(
    (demo) => fill(stops, demo.stops.map((stop, index) => drawStop(app, stop, index + 1))),
    (error) => fill(stops, h("p.error", error.message)),
  );
  return () => {};
}

function drawStop(app, { name, title, text }, number) {
  const [evidence, verdict] = [h("pre", "Not run yet."), h("span.row")];
  async function run() {
    fill(verdict, badge("running"));
    const show = (lines) => fill(evidence, lines.join("\n"));
    try {
      const outcome = await (name === "kill" ? killMidReply(app, show) : app.client.request(`/demo/${name}`, {}));
      show(outcome.evidence);
      const link = h("a", { href: sessionHref(outcome.session, "timeline") }, "See its timeline");
      fill(verdict, badge(outcome.held ? "held" : "broken"), link);
    } catch (error) {
      show([error.message]);
      fill(verdict, badge("error"));
    }
  }
  const about = h("div", h("h2", `${number}. ${title}`), h("p", text), h(".row", button("Run", run, ".primary"), verdict));
  return h("section.stop", { "data-stop": name }, about, h("div", { "aria-live": "polite" }, evidence));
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
