// Small helpers for the document.

export const element = (id) => document.getElementById(id);

export function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

export function addButton(parent, label, className, onclick) {
  return add(parent, "button", { type: "button", textContent: label, className, onclick });
}

export function addCopyButton(parent, text) {
  const button = addButton(parent, "Copy", "quiet copy", async () => {
    button.textContent = (await copy(text())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

// A page that comes over plain HTTP from another machine has no navigator.clipboard.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

// Whether a key press in a text box sends it. A touch keyboard has no Shift+Enter, so there Enter is a new line.
export function sends(event, isChat) {
  const plain = isChat && !event.shiftKey && !isTouchScreen();
  return event.key === "Enter" && !event.isComposing && (event.ctrlKey || event.metaKey || plain);
}

// Makes a change, and keeps the end of the output in view unless the reader has scrolled away from it.
export function following(change) {
  const output = element("output");
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 48;
  change();
  if (atEnd) output.scrollTop = output.scrollHeight;
}
