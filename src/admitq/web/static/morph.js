// Turns a tree of nodes into another with the fewest changes, so that focus, typing and scrolling survive.

function syncAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) {
    // Whether a fold is open is the reader's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

// Children pair up by id, and those with none by their tag and order.
function byKey(parent) {
  const seen = new Map();
  return new Map([...parent.childNodes].map((child) => {
    const kind = `${child.nodeName}#${child.id ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, child];
  }));
}

function syncChildren(old, fresh) {
  const have = byKey(old);
  const want = byKey(fresh);
  for (const [key, child] of have) {
    if (!want.has(key)) child.remove();
  }
  let next = old.firstChild;
  for (const [key, wanted] of want) {
    const child = have.get(key) ?? wanted;
    if (child !== wanted) morph(child, wanted);
    // Moving a node would blur it or end a drag, so the others move around it.
    if (child === next || child.contains(document.activeElement)) next = child.nextSibling;
    else old.insertBefore(child, next);
  }
}

export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
  } else if (old !== document.activeElement || !old.matches("input, select")) {
    const follows = old.matches("pre") && old.scrollHeight - old.scrollTop - old.clientHeight < 4;
    syncAttributes(old, fresh);
    syncChildren(old, fresh);
    if (follows) old.scrollTop = old.scrollHeight;
  }
}
