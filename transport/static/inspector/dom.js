// Views describe the page with `h`, and `render` changes only what differs. So a live update keeps
// the focus and the selection. Nothing is ever parsed as HTML.

class Description {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

/** `h("a.big", {href}, "text")`. An element with a `key` is never reused for anything else. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return new Description(tag || "div", { class: classes.join(" ") || null, ...attributes }, children);
}

const identity = (wanted) => (wanted instanceof Description ? `${wanted.tag} ${wanted.attributes.class} ${wanted.attributes.key}` : "");

export function render(parent, ...children) {
  const spare = Map.groupBy(parent.childNodes, (node) => node.identity);
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const nodes = wanted.map((each) => spare.get(identity(each))?.shift() ?? create(each));
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const [index, node] of nodes.entries()) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, wanted[index]);
  }
}

function create(wanted) {
  const node = wanted instanceof Description ? document.createElement(wanted.tag) : new Text();
  return Object.assign(node, { identity: identity(wanted) });
}

function update(node, wanted) {
  if (node.shown === wanted) return;
  const before = node.shown?.attributes ?? {};
  node.shown = wanted;
  if (node instanceof Text) return void (node.data = wanted);
  render(node, wanted.children);
  for (const name of Object.keys({ ...before, ...wanted.attributes })) {
    const value = wanted.attributes[name];
    if (name === "value") node.value === value || (node.value = value ?? "");
    else if (name === "key" || value === before[name]) continue;
    else if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") Object.assign(node.style, value);
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}

const painters = [];
let frame = 0;

export const onRedraw = (paint) => painters.push(paint);

export function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    for (const paint of painters) paint();
  });
}

/** Gives the last description again while `inputs` are the same, which `render` then skips. */
export function remembering() {
  const known = new WeakMap();
  return (owner, inputs, describe) => {
    if (!known.get(owner)?.inputs.every((input, index) => input === inputs[index])) known.set(owner, { inputs, made: describe() });
    return known.get(owner).made;
  };
}
