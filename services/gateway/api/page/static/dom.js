// Builds the page's elements. Everything from the server or the user enters as text, never as markup.
export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export const div = (className, ...children) => element("div", className, ...children);
export const span = (className, ...children) => element("span", className, ...children);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Sets a node's children, unless that would change nothing, so that a selection or a tooltip stays.
export function fill(node, ...children) {
  const next = node.cloneNode();
  next.append(...children);
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}
