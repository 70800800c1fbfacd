// Text from the model, the server or the user reaches the page only as text nodes and attributes, never as markup.

export const byId = (id) => document.getElementById(id);
export const form = byId("request");
export const mode = () => form.elements.mode.value;
export const isChat = () => mode() === "chat";
export const labelOf = (id) => byId(id)?.labels?.[0]?.textContent.trim();
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** A fault in words for the page's user, and the control in which to mend it, if there is one. */
export class Problem extends Error {
  constructor(message, control = null) {
    super(message);
    this.control = control;
  }
}

/** Makes a change to the page and keeps the end of the chat in view, unless the reader has scrolled back. */
export function keepingEndInView(change) {
  const thread = byId("thread");
  const wasAtEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < 40;
  change();
  if (wasAtEnd) thread.scrollTop = thread.scrollHeight;
}

export function typeInto(box, text) {
  box.value = text;
  box.dispatchEvent(new Event("input", { bubbles: true }));
  box.focus();
}
