// What has failed in all sessions, by cause. It reads the index, so it wakes nobody.
import { ask, button, inform } from "./actions.js";
import { h, redraw } from "./dom.js";
import { loader, poll } from "./loading.js";
import { dotted, empty, loaded, quiet, sessionLink, table } from "./parts.js";
import { period, periodField } from "./periods.js";
import { fold, kept, scroller } from "./place.js";
import { clock, counted, inWords } from "./words.js";

const PAGE = 50;
const REFRESH_MS = 3000;
const PER_SECOND = 5;

// It goes on while the reader looks at other views.
let retrying = null;

const retry = (client, { session_id, kind, id }, careful = true) =>
  kind === "turn" ? client.session(session_id).call("retry", { turn_id: id, careful }) : client.session(session_id).call("retry_delivery", { id });

const endsSoon = ({ kind, until, needs_a_caller }) => (kind === "time" ? until < Date.now() / 1000 + 600 : kind === "child" && !needs_a_caller);
const isAtWork = ({ status, waits }) => status === "active" || (waits.length > 0 && waits.every(endsSoon));

async function retryAll(client, query) {
  const work = (retrying = { cause: query.cause, queue: [], retried: 0, left: [] });
  try {
    for (let page = { next: undefined }; page.next !== null; work.queue.push(...page.failures)) {
      page = await client.failures({ ...query, after: page.next, limit: 1000 });
    }
    while (work.queue.length && !work.isStopped) {
      const failure = work.queue.shift();
      const pace = new Promise((wake) => setTimeout(wake, 1000 / PER_SECOND));
      if (failure.caution) {
        work.left.push(`${failure.session_id}: ${failure.caution}`);
        continue;
      }
      // A session runs one turn at a time, so its other failures wait, in their order.
      if (failure.kind === "turn" && isAtWork(await client.session(failure.session_id).call("snapshot", { limit: 0 }))) {
        const isAlike = ({ session_id }) => session_id === failure.session_id;
        work.queue = [...work.queue.filter((each) => !isAlike(each)), failure, ...work.queue.filter(isAlike)];
      } else {
        await retry(client, failure).then(() => work.retried++, (error) => work.left.push(`${failure.session_id}: ${error.cause === "run_active" ? "It has another turn, which waits." : inWords(error)}`));
      }
      redraw();
      await pace;
    }
  } finally {
    retrying = null;
    const left = work.left.length + work.queue.length;
    inform(`Retried ${work.retried} with the cause ${work.cause}${left ? `, and left ${left}` : ""}. ${work.left[0] ?? ""}`);
  }
}

export function failuresView({ client }) {
  const since = () => period("failures since", "");
  const found = loader(async () => {
    const { causes } = await client.failures({ since: since(), limit: 1 });
    const open = causes.filter(({ cause }) => kept.get(`fold failures ${cause}`));
    const pages = await Promise.all(open.map(async ({ cause }) => [cause, (await client.failures({ cause, since: since(), limit: PAGE })).failures]));
    return { causes, pages: new Map(pages) };
  }, () => kept.get("failures since"));
  found.refresh();

  async function askToRetryAll({ cause, count }) {
    const question = `Try all ${count.toLocaleString("en")} with the cause ${cause} again? ${PER_SECOND} start each second, each as its own caller. Keep this page open meanwhile.`;
    if (await ask(question, { confirm: "Retry all" })) await retryAll(client, { cause, since: since() }).finally(found.refresh);
  }

  async function retryOne(failure) {
    if (failure.caution && !(await ask(`${failure.caution} Retry it even so?`, { confirm: "Retry anyway" }))) return;
    await retry(client, failure, !failure.caution);
  }

  async function drop({ session_id, id }) {
    if (await ask(`Give up this turn of ${session_id}? It cannot be retried then.`, { confirm: "Drop" })) await client.session(session_id).call("drop_failed_turn", { turn_id: id });
  }

  function drawRows({ cause, count }, failures) {
    if (!failures) return found.refresh(), empty("Loading…");
    const rows = failures.map((each) => [
      sessionLink(each.session_id, each.session_id, ...(each.kind === "turn" ? ["trace", each.id] : [])),
      [`${each.kind} of ${each.name}`, each.caution && h(".quiet", each.caution)],
      each.caller,
      clock(each.failed_at),
      h(".row",
        button("Retry", () => retryOne(each).finally(found.refresh), { about: `${each.session_id} ${each.id}`, small: true, weighty: true }),
        each.kind === "turn" && button("Drop…", () => drop(each).finally(found.refresh), { about: `${each.session_id} ${each.id}`, small: true }),
      ),
    ]);
    return [table(cause, ["Session", "What", "For", "Failed", "Action"], rows), count > rows.length && h("p.quiet", `These are the oldest ${rows.length}.`)];
  }

  function drawCause(group, pages) {
    const { cause, count, first_at, last_at, message } = group;
    return h("section.call", { key: cause, "data-anchor": cause, "aria-label": cause },
      h(".row", h("strong.grow", cause), button("Retry all…", () => askToRetryAll(group), { about: cause, disabled: Boolean(retrying) })),
      quiet(dotted(counted(count, "failure"), count > 1 ? `from ${clock(first_at)} to ${clock(last_at)}` : clock(last_at))),
      h(".error.plain", message),
      fold(`failures ${cause}`, "Sessions", () => drawRows(group, pages.get(cause))),
    );
  }

  const drawProgress = (work) =>
    h(".why.row", h("span.grow", { role: "status" }, `Retrying ${work.cause}: ${work.retried} started, ${work.queue.length} to go.`),
      button("Stop", () => (work.isStopped = true), { small: true, local: true }));

  return {
    leave: poll(found.refresh, REFRESH_MS),
    draw: () => [
      h(".heading.bare",
        h(".row", h("h1.grow", "Failures"), periodField("failures since", "", found.refresh)),
        h(".quiet", "Failed turns, and sends, alarms and hooks that gave up."),
      ),
      retrying && drawProgress(retrying),
      scroller("failures", { role: "group", "aria-label": "Causes" },
        h(".column", loaded(found, ({ causes, pages }) => (causes.length ? causes.map((group) => drawCause(group, pages)) : empty(since() ? "Nothing has failed in this time." : "Nothing has failed.")))),
      ),
    ],
  };
}
