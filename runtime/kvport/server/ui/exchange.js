// One prompt and its answer, on the page.

import { add, addButton, addCopyButton, following, sends } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class ExchangeView {
  #exchange;
  #isChat;
  #actions;
  #parts = {};
  #showAnswer;

  // `actions.ask(prompt)` replaces the exchange by a new one, and `actions.save()` stores its conversation.
  constructor(parent, exchange, isChat, actions) {
    [this.#exchange, this.#isChat, this.#actions] = [exchange, isChat, actions];
    const article = add(parent, "article");
    const parts = this.#parts;
    parts.notes = add(article, "div");
    parts.editor = add(article, "div", { className: "editor" });
    parts.prompt = add(article, "div");
    parts.details = add(article, "details", { open: exchange.state === "running" });
    add(parts.details, "summary", { textContent: "Thinking" });
    parts.thinking = add(parts.details, "div", { className: "thinking" });
    const text = add(article, "div", { className: "text" });
    parts.ending = add(article, "div", { className: "ending" });
    parts.tools = add(article, "div", { className: "tools" });
    parts.copy = addCopyButton(parts.tools, () => (isChat ? "" : exchange.prompt) + exchange.answer);
    addButton(parts.tools, "Ask again", "quiet again", () => actions.ask(exchange.prompt));

    let promptTools = parts.tools;
    if (isChat) {
      add(parts.prompt, "div", { className: "user", textContent: exchange.prompt });
      promptTools = add(parts.prompt, "div", { className: "tools" });
      addCopyButton(promptTools, () => exchange.prompt);
      const markdown = new MarkdownView(text);
      this.#showAnswer = (isLive) => markdown.show(exchange.answer, isLive);
    } else {
      add(text, "span", { className: "echo", textContent: exchange.prompt });
      const completion = add(text, "span", { className: "completion" });
      this.#showAnswer = () => (completion.textContent = exchange.answer);
    }
    parts.edit = addButton(promptTools, "Edit", "quiet edit", () => this.#setEditing(exchange.prompt));
    this.#showEditor();
    this.update(false);
  }

  // Shows how the exchange now stands. One that is stored as running, and is not live, was cut off by a reload.
  update(isLive) {
    const [exchange, parts] = [this.#exchange, this.#parts];
    const wasLeft = exchange.state === "running" && !isLive;
    following(() => {
      for (const note of exchange.notes.slice(parts.notes.children.length)) {
        add(parts.notes, "p", { className: "note", textContent: note });
      }
      parts.details.hidden = !exchange.thinking;
      parts.thinking.textContent = exchange.thinking;
      this.#showAnswer(isLive);
      parts.ending.textContent = wasLeft ? "Not finished: the page was left, or another tab is writing it." : exchange.ending;
      parts.ending.classList.toggle("error", exchange.state === "failed");
      parts.tools.hidden = isLive;
      parts.copy.hidden = !exchange.answer;
    });
  }

  // Opens the editor on a text, or closes it if there is none.
  #setEditing(text) {
    this.#exchange.editing = text;
    this.#actions.save();
    this.#showEditor();
    (this.#parts.editor.querySelector("textarea") ?? this.#parts.edit).focus();
  }

  #showEditor() {
    const [exchange, { editor, prompt }] = [this.#exchange, this.#parts];
    editor.replaceChildren();
    prompt.hidden = exchange.editing !== undefined;
    if (exchange.editing === undefined) return;
    const box = add(editor, "textarea", { value: exchange.editing, dir: "auto", ariaLabel: "Edited prompt" });
    const send = () => {
      if (this.#isChat && !box.value.trim()) return;
      delete exchange.editing;
      this.#actions.ask(box.value);
    };
    const tools = add(editor, "div", { className: "tools" });
    addButton(tools, "Cancel", "cancel", () => this.#setEditing());
    addButton(tools, "Send", "primary", send);
    box.oninput = () => {
      exchange.editing = box.value;
      this.#actions.save();
    };
    box.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#setEditing();
      if (!sends(event, this.#isChat)) return;
      event.preventDefault();
      send();
    };
  }
}
