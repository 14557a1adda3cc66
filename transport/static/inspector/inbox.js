// The calls that wait for an answer, across all sessions. It reads the index, so it wakes nobody.
import { button } from "./actions.js";
import { h } from "./dom.js";
import { loader, poll } from "./loading.js";
import { dotted, empty, labels, loaded, sessionLink } from "./parts.js";
import { kept, scroller, scrollToEnd } from "./place.js";
import { questionCards } from "./questions.js";
import { ago } from "./words.js";

const PAGE = 50;
const REFRESH_MS = 1500;

export function inboxView(app) {
  const cursors = () => kept.get("inbox pages", [null]);
  const page = loader(async () => {
    const { calls, next, count } = await app.client.pending({ after: cursors().at(-1), limit: PAGE });
    if (!calls.length && cursors().length > 1) turnTo(cursors().slice(0, -1));
    return { calls, next, count };
  }, cursors);
  const turnTo = (path) => (kept.set("inbox pages", path), scrollToEnd("inbox"), page.refresh());
  const cards = questionCards(app, (call) => dotted(["in ", sessionLink(call.session_id)], call.agent, `asked ${ago(call.asked_at)}`, labels(call.labels).length > 0 && labels(call.labels)));
  page.refresh();
  poll(page.refresh, REFRESH_MS);

  function drawPage({ calls, next, count }) {
    const drawn = cards(calls);
    const isFirst = cursors().length === 1;
    return [
      drawn.length ? drawn : empty("Nothing waits for an answer."),
      (next || !isFirst) && h(".row.pager",
        button("Previous", () => turnTo(cursors().slice(0, -1)), { disabled: isFirst }),
        h("span.quiet", `Page ${cursors().length}: ${calls.length} of ${count.toLocaleString("en")}`),
        button("Next", () => turnTo([...cursors(), next]), { disabled: !next }),
      ),
    ];
  }

  return {
    show: page.refresh,
    draw: () => [
      h(".heading.bare", h("h1", "Inbox"), h(".quiet", "Approvals and client tools from every session, the oldest first.")),
      scroller("inbox", { role: "group", "aria-label": "Waiting calls" }, h(".column", loaded(page, drawPage))),
    ],
    drawCount: () => page.data?.count > 0 && [" ", h("span.badge", { "data-tone": "waiting" }, page.data.count.toLocaleString("en"))],
  };
}
