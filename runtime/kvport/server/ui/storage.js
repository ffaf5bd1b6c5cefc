// Conversations and settings, in the browser's own storage.
//
// A conversation is { id, isChat, draft, updated, exchanges }. An exchange is a prompt with what came of it:
// { prompt, answer, thinking, model, notes, state, ending }, and `editing` while its prompt is being changed.
// Its state is "running", "finished", "stopped" or "failed". Each conversation is an item of its own, so that tabs
// do not overwrite each other's.

import { element } from "./dom.js";

const CONVERSATION = "kvport.conversation.";
const SETTING = "kvport.setting.";
const unsaved = new Map(); // What the browser refused to store. It lasts as long as the page.

function read(name) {
  try {
    return JSON.parse(unsaved.get(name) ?? localStorage.getItem(name));
  } catch {
    return null;
  }
}

// Storing null removes the item.
function write(name, value) {
  const text = JSON.stringify(value);
  unsaved.delete(name);
  try {
    if (value === null) localStorage.removeItem(name);
    else localStorage.setItem(name, text);
  } catch {
    if (value !== null) unsaved.set(name, text);
  }
  element("warning").hidden = !hasUnsaved();
}

function storedNames() {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}

export const hasUnsaved = () => unsaved.size > 0;

export function newConversation(isChat) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, isChat, draft: "", updated: Date.now(), exchanges: [] };
}

export function loadConversation(id) {
  const found = read(CONVERSATION + id);
  return Array.isArray(found?.exchanges) ? found : null;
}

// Lists them all, the latest first.
export function loadConversations() {
  const names = [...new Set([...storedNames(), ...unsaved.keys()])].filter((name) => name.startsWith(CONVERSATION));
  const found = names.map((name) => loadConversation(name.slice(CONVERSATION.length)));
  return found.filter(Boolean).sort((a, b) => b.updated - a.updated);
}

export function saveConversation(conversation) {
  write(CONVERSATION + conversation.id, conversation.exchanges.length || conversation.draft ? conversation : null);
}

export function deleteConversation(id) {
  write(CONVERSATION + id, null);
  for (const [name, text] of [...unsaved]) write(name, JSON.parse(text)); // There may be room now.
}

export const loadSetting = (name) => read(SETTING + name);
export const saveSetting = (name, value) => write(SETTING + name, value);

// The API key is only in the tab's session storage, which ends with the tab.
export function rememberKey(field) {
  try {
    const storage = sessionStorage;
    field.value = storage.getItem("kvport.key") ?? "";
    field.addEventListener("input", () => storage.setItem("kvport.key", field.value));
  } catch {
    // Storage is turned off, so the key lasts until a reload.
  }
}
