// A small Markdown that makes nodes. It has no raw HTML, and an image is only a link to one.
import { h, table } from "./dom.js";

const INLINE = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|\*([^*\s][^*\n]*)\*|!?\[([^[\]\n]+)\]\((https?:\/\/[^\s()]+)\)/g;
const ITEM = /^\s*(?:[-*+]|(\d+)[.)])\s+/;
const HEADING = /^#{1,6}\s+/;
const FENCE = /^\s*```/;

function inline(text) {
  const nodes = [];
  let from = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, href] = found;
    nodes.push(text.slice(from, found.index));
    if (href) nodes.push(h("a", { href, rel: "noreferrer noopener", target: "_blank" }, label));
    else nodes.push(code ? h("code", code) : strong ? h("strong", inline(strong)) : h("em", emphasis));
    from = found.index + whole.length;
  }
  return [...nodes, text.slice(from)];
}

export function markdown(text) {
  const lines = text.split(/\r?\n/);
  const blocks = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isProse = (line) => line.trim() && ![FENCE, HEADING, ITEM, /^>/].some((mark) => mark.test(line));
  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) {
      at++;
    } else if (FENCE.test(line)) {
      at++;
      blocks.push(h("pre", takeWhile((next) => !FENCE.test(next)).join("\n")));
      at++;
    } else if (HEADING.test(line)) {
      blocks.push(h("h2", inline(lines[at++].replace(HEADING, ""))));
    } else if (ITEM.test(line)) {
      const start = line.match(ITEM)[1];
      const items = takeWhile((next) => ITEM.test(next)).map((item) => h("li", inline(item.replace(ITEM, ""))));
      blocks.push(h(start ? "ol" : "ul", { start }, items));
    } else if (line.startsWith(">")) {
      const quoted = takeWhile((next) => next.startsWith(">")).map((next) => next.replace(/^> ?/, ""));
      blocks.push(h("blockquote", h("p", inline(quoted.join("\n")))));
    } else if (line.startsWith("|") && /^\|[\s:|-]+$/.test(lines[at + 1] ?? "")) {
      const cells = (row) => row.trim().replace(/^\||\|$/g, "").split("|").map((cell) => inline(cell.trim()));
      const [head, , ...rows] = takeWhile((next) => next.startsWith("|")).map(cells);
      blocks.push(table(head, rows));
    } else {
      blocks.push(h("p", inline(takeWhile(isProse).join("\n"))));
    }
  }
  return blocks;
}
