// Tokens and cost, over time and by group. It reads the index, so it wakes nobody.
import { h } from "./dom.js";
import { loader, poll } from "./loading.js";
import { empty, loaded, quiet, table } from "./parts.js";
import { period, periodField } from "./periods.js";
import { field, kept, options, scroller } from "./place.js";
import { counted } from "./words.js";

const REFRESH_MS = 10_000;
const MOST_ROWS = 200;
const MOST_BARS = 366;
const USUAL_HOURS = "168";
const STEPS = { hour: 3_600_000, day: 86_400_000 };

const number = (count) => count.toLocaleString("en");
const tokensOf = ({ usage }) => usage.input_tokens + usage.output_tokens;
const dollars = (cost) => `$${cost.toLocaleString("en", { minimumFractionDigits: 4, maximumFractionDigits: 4 })}`;
const costOf = ({ cost, unpriced_tokens }) => (!unpriced_tokens ? dollars(cost) : cost ? `${dollars(cost)} + ?` : "?");

export function usageView({ client }) {
  const grouping = () => kept.get("usage by", "agent");
  const label = () => kept.get("usage label", "").trim();
  const found = loader(async () => {
    const since = period("usage since", USUAL_HOURS);
    const step = Date.now() / 1000 - since < 2 * 86400 ? "hour" : "day";
    const by = grouping() !== "label" ? grouping() : label() && `label:${label()}`;
    const [overTime, grouped] = await Promise.all([client.usage({ by: step, since }), by && client.usage({ by, since })]);
    return { overTime, grouped, since };
  }, () => [grouping(), label(), kept.get("usage since")]);
  found.refresh();

  function drawAll({ overTime, grouped, since }) {
    if (!overTime.groups.length) return empty("No model was called in this time.");
    const { total } = overTime;
    return [
      h("p", `${counted(total.calls, "call")}, ${counted(tokensOf(total), "token")}${total.cost || !total.unpriced_tokens ? `, ${costOf(total)}` : ""}`),
      total.unpriced_tokens > 0 && h("p.quiet", `${counted(total.unpriced_tokens, "token")} have no known price. Prices come from a Budget, or for public models from the extra “prices”.`),
      drawChart("Tokens", overTime, since, tokensOf, number),
      total.cost > 0 && drawChart("Cost", overTime, since, ({ cost }) => cost, dollars),
      grouped ? drawGroups(grouped) : empty("Type the name of a label."),
    ];
  }

  return {
    leave: poll(found.refresh, REFRESH_MS),
    draw: () => [
      h(".heading.bare", h(".row",
        h("h1.grow", "Usage"),
        field("select", "usage by", { "aria-label": "Group by", initial: "agent", changed: found.refresh }, options(["agent", "model", "label"].map((by) => [by, `By ${by}`]))),
        grouping() === "label" && field("input", "usage label", { "aria-label": "Label's name", placeholder: "tenant", changed: found.refresh }),
        periodField("usage since", USUAL_HOURS, found.refresh),
      )),
      scroller("usage", { role: "group", "aria-label": "Usage" }, h(".column", loaded(found, drawAll))),
    ],
  };
}

function drawChart(title, { by, groups }, since, valueOf, written) {
  const step = STEPS[by];
  const values = new Map(groups.map((group) => [Date.parse(group.key), valueOf(group)]));
  const last = Math.max(Math.floor(Date.now() / step) * step, ...values.keys());
  const first = Math.max(since ? Math.floor((since * 1000) / step) * step : Math.min(...values.keys()), last - (MOST_BARS - 1) * step);
  const times = Array.from({ length: (last - first) / step + 1 }, (_, index) => first + index * step);
  const most = Math.max(...times.map((time) => values.get(time) ?? 0));
  const named = (time) => new Date(time).toISOString().slice(0, by === "day" ? 10 : 16).replace("T", " ");
  const bars = times.map((time) => {
    const said = `${named(time)}: ${written(values.get(time) ?? 0)}`;
    return h("li", { title: said }, values.get(time) > 0 && h(".bar", { role: "img", "aria-label": said, style: { height: `${(100 * values.get(time)) / most}%` } }));
  });
  return h("figure.chart", { key: title, "aria-label": title },
    h("figcaption", h("strong", `${title} for each ${by}`), " ", quiet(`at most ${written(most)}`)),
    h("ol", bars),
    h(".row.quiet", h("span.grow", named(first)), `${named(last)} UTC`),
  );
}

function drawGroups({ by, groups }) {
  const row = ({ key, calls, usage, ...rest }) => [key ?? quiet("none"), ...[calls, usage.input_tokens, usage.cached_tokens, usage.output_tokens].map(number), costOf(rest)];
  return [
    table("Groups", [by.replace(/^label:/, ""), "Calls", "Input", "Cached", "Output", "Cost"], groups.slice(0, MOST_ROWS).map(row)),
    groups.length > MOST_ROWS && h("p.quiet", `These are the largest ${MOST_ROWS} of ${number(groups.length)}. The command “cellkeep usage” lists them all.`),
  ];
}
