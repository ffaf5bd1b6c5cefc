// The page's controls, and the conversation that is open. Its id is in the address, so reloading and Back both work.

import { answer, modelChange } from "./answering.js";
import { NUMBERS, fetchModel } from "./api.js";
import { add, addButton, element, following, isTouchScreen, sends } from "./dom.js";
import { ExchangeView } from "./exchange.js";
import * as storage from "./storage.js";

const output = element("output");
const prompt = element("prompt");

let model = null; // Its card in /v1/models.
let current = null; // The open conversation.
let running = null; // The answer that is being written: its AbortController, and a promise of its end.
const undos = []; // Conversations as they were before an edit or a deletion, the latest last.

// Showing

function report(text, isError = false) {
  following(() => {
    element("status").textContent = text;
    element("status").classList.toggle("error", isError);
  });
}

function showProblem(error) {
  report(error.message, true);
  if (!error.field) return;
  showPanel("settings");
  element(error.field).focus();
}

// On a narrow screen, shows the chats or the settings, or with no name neither.
function showPanel(name) {
  for (const panel of ["chats", "settings"]) {
    following(() => element(panel).classList.toggle("open", panel === name));
    element(`show-${panel}`).ariaExpanded = panel === name;
  }
}

function focusPrompt() {
  if (!isTouchScreen()) prompt.focus(); // There, the keyboard would cover the answer.
}

// Offers a way back from a change. Earlier offers come back as later ones are taken.
function offerUndo(label, conversation) {
  undos.push({ label, conversation });
  showUndo();
}

function showUndo() {
  following(() => Object.assign(element("undo"), { hidden: !undos.length, textContent: undos.at(-1)?.label ?? "" }));
}

const titleOf = (conversation) => (conversation.exchanges[0]?.prompt ?? conversation.draft).trim().slice(0, 80) || "Untitled";

function showList() {
  element("list").replaceChildren();
  for (const conversation of storage.loadConversations()) {
    const item = add(element("list"), "li");
    const title = titleOf(conversation);
    const ariaCurrent = conversation.id === current.id;
    add(item, "a", { href: `#${conversation.id}`, textContent: title, title, dir: "auto", ariaCurrent, onclick: () => showPanel() });
    addButton(item, "Delete", "quiet delete", () => remove(conversation.id)).ariaLabel = `Delete ${title}`;
  }
}

function showExchange(exchange) {
  const ask = (text) => start(text, current.exchanges.indexOf(exchange));
  return new ExchangeView(output, exchange, current.isChat, { ask, save: () => storage.saveConversation(current) });
}

// Shows the open conversation from its start, and returns the views of its exchanges.
function showConversation() {
  const { isChat } = current;
  output.replaceChildren();
  output.classList.toggle("plain", !isChat);
  output.dataset.hint = isChat ? "Ask something to begin." : "Type the start of a text, and the model goes on from it.";
  prompt.placeholder = isChat ? "Message" : "Prompt (Ctrl+Enter generates)";
  element("generate").textContent = isChat ? "Send" : "Generate";
  element("new").textContent = prefersChat() ? "New chat" : "New text";
  element("chat").checked = isChat;
  element("system-field").hidden = !isChat;
  const views = current.exchanges.map(showExchange);
  output.scrollTop = output.scrollHeight;
  return views;
}

// Conversations

const prefersChat = () => (model?.chat ?? true) && (storage.loadSetting("chat") ?? true);

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

async function open(conversation, changeAddress = "pushState") {
  await stop();
  current = conversation;
  if (location.hash !== `#${current.id}`) history[changeAddress](null, "", `#${current.id}`);
  prompt.value = current.draft;
  showConversation();
  showList();
  report("");
}

async function openAddress() {
  await stop();
  const id = location.hash.slice(1);
  const found = id ? storage.loadConversation(id) : storage.loadConversations()[0];
  await open(found ?? storage.newConversation(prefersChat()), "replaceState");
  focusPrompt();
}

async function remove(id) {
  if (id === current.id) await stop();
  const removed = storage.loadConversation(id);
  storage.deleteConversation(id);
  if (id === current.id) await open(storage.newConversation(prefersChat()), "replaceState");
  showList();
  report("Deleted.");
  offerUndo("Undo delete", removed);
  element("undo").focus();
}

// Brings back a deleted conversation, or the exchanges that an edit replaced.
async function undo() {
  await stop();
  const { conversation } = undos.pop();
  conversation.draft = storage.loadConversation(conversation.id)?.draft ?? conversation.draft;
  storage.saveConversation(conversation);
  showUndo();
  await open(conversation);
  focusPrompt();
}

// Answers

// Asks `text` as exchange number `index`. In a chat, it takes the place of all from there on.
async function start(text, index = current.exchanges.length) {
  await stop();
  const { exchanges, isChat } = current;
  const ending = "Waiting for the model, which is reading the prompt or answering others…";
  const exchange = { prompt: text, answer: "", thinking: "", notes: [], state: "running", ending };
  const before = structuredClone(current);
  const replaced = exchanges.splice(index, isChat ? exchanges.length : 1, exchange);
  const losesText = replaced.some((one) => one.answer || one.prompt !== text);
  if (losesText) offerUndo("Undo", before);
  if (!replaced.length) undos.length = 0; // Going back now would lose the new exchange.
  showUndo();
  const view = replaced.length ? showConversation()[index] : showExchange(exchange);
  current.updated = Date.now();
  storage.saveConversation(current);
  showList();
  showPanel();
  view.update(true);
  output.scrollTop = output.scrollHeight;
  focusPrompt();
  const controller = new AbortController();
  setRunning({ controller, ended: write(exchange, view, controller.signal) });
}

async function write(exchange, view, signal) {
  report("Writing…");
  try {
    await meetModel(signal);
    report(await answer(current, exchange, model, signal, () => view.update(true)));
    exchange.state = "finished";
  } catch (error) {
    const begun = exchange.answer || exchange.thinking;
    exchange.state = signal.aborted ? "stopped" : "failed";
    exchange.ending = signal.aborted ? "Stopped." : `${begun ? "Cut off by an error" : "Not answered"}. ${error.message}`;
    if (signal.aborted) report("Stopped");
    else showProblem(error);
  }
  view.update(false);
  storage.saveConversation(current);
  setRunning(null);
}

function setRunning(now) {
  running = now;
  if (document.activeElement === element("stop")) focusPrompt(); // A disabled button would lose the focus.
  element("generate").disabled = output.ariaBusy = running !== null;
  element("stop").disabled = running === null;
}

// Asks which model is served. It may have changed, as a server can be restarted under an open page.
async function meetModel(signal) {
  const before = model;
  model = await fetchModel(signal);
  element("model").textContent = model.id;
  element("chat-field").hidden = !model.chat;
  if (!current.exchanges.length) {
    current.isChat = prefersChat();
    showConversation();
  }
  return modelChange(before ?? current.exchanges.findLast((one) => one.model)?.model, model);
}

async function checkModel() {
  const change = running ? "" : await meetModel();
  if (change) report(change);
}

// The controls

element("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!model && !(await checkModel().then(() => true, showProblem))) return;
  const text = prompt.value;
  if (running || (current.isChat && !text.trim())) return;
  if (current.isChat) prompt.value = current.draft = "";
  await start(text);
});
prompt.addEventListener("keydown", (event) => {
  if (!sends(event, current.isChat)) return;
  event.preventDefault();
  element("form").requestSubmit();
});
prompt.addEventListener("input", () => {
  current.draft = prompt.value;
  storage.saveConversation(current);
  if (!current.exchanges.length) showList(); // The draft is its title.
});
element("stop").addEventListener("click", stop);
element("undo").addEventListener("click", undo);
element("new").addEventListener("click", async () => {
  await open(storage.newConversation(prefersChat()));
  showPanel();
  prompt.focus();
});
element("chat").addEventListener("change", async ({ target }) => {
  storage.saveSetting("chat", target.checked);
  const next = current.exchanges.length ? storage.newConversation(target.checked) : current;
  storage.saveConversation(Object.assign(next, { isChat: target.checked, draft: prompt.value }));
  await open(next);
});
for (const panel of ["chats", "settings"]) {
  element(`show-${panel}`).addEventListener("click", () => showPanel(element(panel).classList.contains("open") ? "" : panel));
}
for (const name of [...NUMBERS, "system"]) {
  element(name).value = storage.loadSetting(name) ?? "";
  element(name).addEventListener("input", () => storage.saveSetting(name, element(name).value));
}
storage.rememberKey(element("key"));

// Enter in a setting tries again what has just failed, or else goes back to the prompt.
element("settings").addEventListener("keydown", async (event) => {
  if (event.key !== "Enter" || event.isComposing || event.target.tagName !== "INPUT" || running) return;
  event.preventDefault();
  const last = current.exchanges.at(-1);
  if (last?.state === "failed") return start(last.prompt, current.exchanges.length - 1);
  report("");
  showPanel();
  prompt.focus();
  showConversation(); // Its Markdown may have waited for the key.
  await checkModel().catch(showProblem);
});

addEventListener("hashchange", openAddress);
addEventListener("focus", () => checkModel().catch(() => {}));
addEventListener("pagehide", () => running && storage.saveConversation(current));
addEventListener("beforeunload", (event) => storage.hasUnsaved() && event.preventDefault());
// Another tab has saved something.
addEventListener("storage", () => {
  const exchanges = storage.loadConversation(current.id)?.exchanges ?? [];
  if (!running && JSON.stringify(exchanges) !== JSON.stringify(current.exchanges)) {
    current.exchanges = exchanges;
    showConversation();
  }
  showList();
});

await openAddress();
await checkModel().catch(showProblem);
