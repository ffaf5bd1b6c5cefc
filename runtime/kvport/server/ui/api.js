// Requests to the server, and its failures in plain words.

import { element } from "./dom.js";

export const NUMBERS = ["max_tokens", "temperature", "seed"];
const GONE = "The server cannot be reached. Check that kvport serve is still running, then ask again.";

// A failure. `field` is the id of the setting that mends it, and `code` is the server's own name for it.
export class Problem extends Error {
  constructor(message, { field, code } = {}) {
    super(message);
    Object.assign(this, { field, code });
  }
}

const labelOf = (field) => element(field).previousElementSibling.textContent;

// Writes the numeric settings as JSON members. Whole numbers go as typed, as JavaScript would round a seed past 2^53.
function numberMembers() {
  const typed = NUMBERS.map((field) => [field, element(field).value.trim()]);
  return typed.filter(([, text]) => text).map(([field, text]) => {
    const whole = field !== "temperature";
    if (!(whole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/).test(text)) {
      throw new Problem(`${labelOf(field)} must be a ${whole ? "whole " : ""}number, from 0.`, { field });
    }
    return `"${field}":${whole ? BigInt(text) : Number(text.replace(",", "."))},`;
  }).join("");
}

function headers() {
  const key = element("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Problem("The API key is wrong: a key is ASCII, with no spaces.", { field: "key" });
  return { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
}

function problemOf(status, error) {
  if (status === 401) {
    const message = element("key").value.trim() ? "The API key is wrong." : "This server needs an API key. Enter it in the settings.";
    return new Problem(message, { field: "key" });
  }
  if (status === 413) return new Problem("The request is too large for this server.", { code: "context_length_exceeded" });
  // Without our own kind of error, the answer is a proxy's.
  if (!error?.message) return new Problem(status >= 502 ? GONE : `The request was refused (${status}).`);
  if (!NUMBERS.includes(error.param)) return new Problem(error.message, { code: error.code });
  return new Problem(error.message.replace(/^\w+/, labelOf(error.param)), { field: error.param });
}

async function request(path, body, signal) {
  const options = { method: body ? "POST" : "GET", body, headers: headers(), signal, cache: "no-store" };
  const response = await fetch(path, options).catch(() => Promise.reject(new Problem(GONE)));
  if (response.ok) return response;
  throw problemOf(response.status, (await response.json().catch(() => ({}))).error);
}

const post = async (path, body) => (await request(path, JSON.stringify(body))).json();

export const fetchModel = async (signal) => (await (await request("v1/models", null, signal)).json()).data[0];
export const renderMarkdown = async (text) => (await post("ui/markdown", { text })).html;
export const countTokens = async (messages) => (await post("tokenize", { messages })).count;

// Yields the chunks of a streamed answer.
export async function* stream(path, body, signal) {
  const rest = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }).slice(1);
  const response = await request(path, `{${numberMembers()}${rest}`, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Problem(chunk.error.message);
      yield chunk;
    }
  }
  throw new Problem("The connection to the server was lost. Check that kvport serve is still running.");
}
