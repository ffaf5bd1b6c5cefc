// Prompts and output reach the page only as text nodes.
const element = (id) => document.getElementById(id);
const output = element("output");
const isChat = () => element("chat").checked;
const GONE = "The server cannot be reached. Check that kvport serve is still running, then send again.";

let model = null; // Its card in /v1/models.
let messages = []; // The conversation so far, without the system message.
let running = null; // The AbortController of the answer that is being written.

// A failure in plain words. `field` names the setting that mends it.
class Problem extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

// Talking to the server

// Whole numbers are sent as they were typed, since a JavaScript number would round a seed past 2^53.
function numberFields() {
  const typed = ["max_tokens", "temperature", "seed"].map((name) => [name, element(name).value.trim()]);
  return typed.filter(([, text]) => text).map(([name, text]) => {
    const whole = name !== "temperature";
    if (!(whole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/).test(text)) {
      const label = element(name).previousElementSibling.textContent;
      throw new Problem(`${label} must be a ${whole ? "whole " : ""}number, from 0.`, name);
    }
    return `"${name}":${whole ? BigInt(text) : Number(text.replace(",", "."))},`;
  }).join("");
}

function headers() {
  const key = element("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Problem("The API key is wrong: a key is ASCII, with no spaces.", "key");
  return { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
}

async function ask(path, options) {
  const response = await fetch(path, options).catch(() => Promise.reject(new Problem(GONE)));
  if (response.ok) return response;
  if (response.status === 401) {
    const given = element("key").value.trim();
    throw new Problem(given ? "The API key is wrong." : "This server needs an API key. Enter it in the settings.", "key");
  }
  const { error } = await response.json().catch(() => ({}));
  if (error?.code === "context_length_exceeded" && messages.length) {
    throw new Problem(`The conversation no longer fits this model's ${model.max_model_len} tokens. Start a new chat.`);
  }
  // Without our own kind of error, the answer is a proxy's.
  throw new Problem(error?.message ?? (response.status >= 502 ? GONE : `The request was refused (${response.status}).`));
}

async function* chunks(path, body, signal) {
  const rest = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }).slice(1);
  const response = await ask(path, { method: "POST", body: `{${numberFields()}${rest}`, headers: headers(), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const frames = (unfinished + piece.value).split("\n\n");
    unfinished = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Problem(chunk.error.message);
      yield chunk;
    }
  }
  throw new Problem("The connection to the server was lost. Check that kvport serve is still running.");
}

// Showing an answer. Each of the two modes has `request`, and `begin`, which makes the place for the answer.

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const chat = {
  request(content) {
    const system = element("system").value.trim() ? [{ role: "system", content: element("system").value }] : [];
    return ["v1/chat/completions", { messages: [...system, ...messages, { role: "user", content }] }];
  },
  begin(content) {
    if (element("prompt").value === content) element("prompt").value = "";
    add(output, "div", { className: "user", textContent: content });
    const turn = add(output, "div", { className: "assistant" });
    const thinking = add(turn, "details", { hidden: true, open: true });
    add(thinking, "summary", { textContent: "Thinking" });
    const text = add(turn, "div", { className: "text" });
    const answer = { role: "assistant", content: "" };
    messages.push({ role: "user", content }, answer);
    return {
      write({ delta }) {
        if (delta.reasoning_content) Object.assign(thinking, { hidden: false }).append(delta.reasoning_content);
        text.append(delta.content ?? "");
        answer.content += delta.content ?? "";
      },
      cut: (why) => add(turn, "div", { className: "ending", textContent: why }),
    };
  },
};

const completion = {
  request: (prompt) => ["v1/completions", { prompt }],
  begin(prompt) {
    output.replaceChildren();
    add(output, "span", { id: "echo", textContent: prompt });
    const text = add(output, "span", { id: "completion" });
    return { write: (choice) => text.append(choice.text), cut() {} };
  },
};

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 48;
  change();
  if (atEnd) output.scrollTop = output.scrollHeight;
}

function report(text, isError = false) {
  following(() => {
    element("status").textContent = text;
    element("status").classList.toggle("error", isError);
  });
}

function whyCut(reason, usage) {
  if (reason !== "length") return "";
  const asked = Number(element("max_tokens").value) === usage.completion_tokens;
  const full = !asked && [0, 1].includes(usage.total_tokens - model.max_model_len);
  return full ? "Cut off: the model's context is full." : "Cut off at the token limit (Max tokens).";
}

// Nothing on the page changes before the answer begins, so a refused request loses no text.
async function generate(signal) {
  const prompt = element("prompt").value;
  const mode = isChat() ? chat : completion;
  const started = performance.now();
  let answer, reason;
  report("Writing…");
  try {
    for await (const { choices: [choice], usage } of chunks(...mode.request(prompt), signal)) {
      if (!answer) {
        answer = mode.begin(prompt);
        output.scrollTop = output.scrollHeight;
      }
      if (choice) following(() => answer.write(choice));
      reason = choice?.finish_reason ?? reason;
      if (usage) {
        const why = whyCut(reason, usage);
        const seconds = ((performance.now() - started) / 1000).toFixed(2);
        if (why) following(() => answer.cut(why));
        report(`${usage.completion_tokens} tokens in ${seconds} s. ${why || "The model ended its answer."}`);
      }
    }
  } catch (error) {
    following(() => answer?.cut(signal.aborted ? "Stopped." : "Cut off by an error."));
    if (!signal.aborted) throw error;
    report("Stopped");
  }
}

// The controls

function showSettings(open) {
  element("settings").classList.toggle("open", open);
  element("show-settings").setAttribute("aria-expanded", open);
}

function showProblem(error) {
  report(error.message, true);
  if (!error.field) return;
  showSettings(true);
  element(error.field).focus();
}

function startAnew() {
  messages = [];
  output.replaceChildren();
  output.classList.toggle("plain", !isChat());
  output.dataset.hint = isChat() ? "Ask something to begin." : "Type the start of a text, and the model goes on from it.";
  element("prompt").placeholder = isChat() ? "Message" : "Prompt (Ctrl+Enter generates)";
  element("generate").textContent = isChat() ? "Send" : "Generate";
  element("new").textContent = isChat() ? "New chat" : "Clear";
  element("system-field").hidden = !isChat();
  report("");
}

function setRunning(controller) {
  running = controller;
  for (const id of ["generate", "new", "chat"]) element(id).disabled = running !== null;
  element("stop").disabled = running === null;
}

async function meetModel() {
  [model] = (await (await ask("v1/models")).json()).data;
  element("chat").checked = model.chat;
  element("chat-field").hidden = !model.chat;
  startAnew();
  element("model").textContent = model.id;
}

element("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running || (isChat() && !element("prompt").value.trim())) return;
  setRunning(new AbortController());
  try {
    if (!model) await meetModel();
    await generate(running.signal);
  } catch (error) {
    showProblem(error);
  }
  setRunning(null);
});
element("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  element("form").requestSubmit();
});
element("stop").addEventListener("click", () => running?.abort());
element("chat").addEventListener("change", startAnew);
element("new").addEventListener("click", () => {
  startAnew();
  element("prompt").focus();
});
element("show-settings").addEventListener("click", () => showSettings(!element("settings").classList.contains("open")));

await meetModel().catch(showProblem);
