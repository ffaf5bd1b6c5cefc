// An answer's text, shown as Markdown while it grows. Only the server's renderer makes HTML, and it escapes the text's own.

import { renderMarkdown } from "./api.js";
import { add, addCopyButton, following } from "./dom.js";

const PAUSE = 600; // Milliseconds between two renderings of a growing text. They take time from the model.

export class MarkdownView {
  #box;
  #tail; // Holds, as plain text, what has come since the last rendering.
  #text = "";
  #rendered = "";
  #busy = false;
  #isGrowing = false;
  #endPause;

  constructor(box) {
    this.#box = box;
    this.#tail = add(box, "span", { className: "tail" });
  }

  // A text that has stopped growing is rendered at once.
  show(text, isGrowing) {
    [this.#text, this.#isGrowing] = [text, isGrowing];
    if (!isGrowing) this.#endPause?.();
    this.#tail.textContent = text.slice(this.#rendered.length);
    if (!this.#busy) this.#catchUp();
  }

  // If the server cannot render it, the text stays as it is.
  async #catchUp() {
    this.#busy = true;
    while (this.#rendered !== this.#text) {
      const text = this.#text;
      const started = performance.now();
      const html = await renderMarkdown(text).catch(() => null);
      if (html !== null) following(() => this.#replace(text, html));
      const pause = this.#isGrowing ? Math.max(PAUSE, 5 * (performance.now() - started)) : 0;
      await new Promise((resolve) => setTimeout((this.#endPause = resolve), pause));
      if (html === null && text === this.#text) break;
    }
    this.#busy = false;
  }

  #replace(text, html) {
    const box = this.#box;
    box.innerHTML = html;
    box.classList.add("markdown");
    for (const block of box.children) block.dir = "auto";
    for (const link of box.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    const block = [...box.querySelectorAll("p, li, table, h1, h2, h3, h4, h5, h6, pre > code")].at(-1);
    const last = block?.matches("p, li, code") ? block : box; // Further lines are no part of a heading or a cell.
    for (const code of box.querySelectorAll("pre > code")) frame(code);
    this.#rendered = text;
    this.#tail.textContent = this.#text.slice(text.length);
    last.append(this.#tail);
  }
}

// Puts a block of code under a bar with its language and a button that copies it.
function frame(code) {
  const pre = code.parentElement;
  const box = Object.assign(document.createElement("div"), { className: "code", dir: "ltr" });
  pre.replaceWith(box);
  const bar = add(box, "div", { className: "tools" });
  add(bar, "span", { textContent: code.className.replace("language-", "") });
  addCopyButton(bar, () => code.textContent.replace(/\n$/, ""));
  box.append(Object.assign(pre, { dir: "ltr" }));
}
